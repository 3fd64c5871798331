#pragma once

#include "import/operation.h"

namespace ingot::importer {

using Op = const Operation&;

inline int dim(Op op) { return op["dim"].axis(); }

// Some overloads, separated by spaces and without "aten." or ".default", and a function that imports them.
struct Row {
  template <class Result>
  Row(std::string_view overloads, Result (*import)(Op))
      : names(overloads), run([import](Op op) { return as_argument(import(op)); }) {}
  template <class Lambda>
  Row(std::string_view overloads, Lambda import) : Row(overloads, +import) {}

  std::string_view names;
  std::function<Argument(Op)> run;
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
