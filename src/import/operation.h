// One operator of a foreign graph, as plain data. Front ends transcribe into it and interpret nothing.
#pragma once

#include <string_view>
#include <utility>
#include <variant>

#include "import/composites/composites.h"

namespace ingot::importer {

// Also what an operator gives: a tensor, or a list of results. The accessors refuse what has another type.
struct Argument {
  using List = std::vector<Argument>;
  std::variant<std::monostate, bool, Size, double, std::string, DType, Value, List> value;

  bool is_none() const { return is<std::monostate>(); }
  template <class T>
  bool is() const {
    return std::holds_alternative<T>(value);
  }

  bool flag() const;  // false for none
  Size size() const;
  int64_t integer() const;
  int axis() const;
  double number() const;
  const std::string& text() const;
  const Value& tensor() const;
  Term term() const;  // a tensor or a number

  DType dtype_or(DType fallback) const;
  Value tensor_or_null() const;
  std::optional<Size> optional_size() const;
  std::optional<double> optional_number() const;

  // None is an empty list, and anything else that is not a list is a list of one.
  List list() const;
  Shape sizes() const;
  Integers integers() const;
  Axes axes() const;
  std::vector<Value> tensors() const;  // null for none
};

inline const Argument kNone;

inline Argument as_argument(const Value& value) { return value ? Argument{value} : Argument{}; }
inline Argument as_argument(const Term& term) { return {build(term)}; }
Argument as_argument(const std::vector<Value>& values);

std::vector<std::string> words_of(std::string_view text);

struct Operation {
  std::string name;                                         // "aten.add.Tensor"
  std::vector<std::pair<std::string, Argument>> arguments;  // all of them, defaults included
  std::string layer;

  // Each gives none for an argument that this overload lacks.
  const Argument& operator[](int position) const;
  const Argument& operator[](std::string_view argument) const;
  const Value& x() const { return (*this)[0].tensor(); }
};

}  // namespace ingot::importer
