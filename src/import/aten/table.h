#pragma once

#include "import/operation.h"

namespace ingot::importer {

using Op = const Operation&;

inline int dim(Op op) { return op["dim"].axis(); }

inline Argument as_result(const Term& term) { return {build(term)}; }
inline Argument as_result(const Value& value) { return {value}; }
Argument as_result(const std::vector<Value>& values);  // null for those that are not computed

// Some overloads, separated by spaces and without "aten." or ".default", and a lambda that imports them.
struct Row {
  template <class Import>
  Row(std::string_view overloads, Import /*import*/)
      : names(overloads), run([](Op op) { return as_result(Import{}(op)); }) {}

  std::string_view names;
  Argument (*run)(Op);
};

using Table = std::vector<Row>;

Table pointwise_rows();
Table shape_rows();
Table creation_rows();
Table reduction_rows();
Table layer_rows();
Table indexing_rows();
Table sampling_rows();
// These two are in namespaces of their own.
Table torchvision_rows();
Table ingot_rows();

// sampling.cpp, for Ingot's forms of those operators
Value kept_boxes(Op op);
Value align_rois_on_levels(Op op);

}  // namespace ingot::importer
