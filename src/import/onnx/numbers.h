// Scalar arithmetic at import, on numbers that may depend on the graph's dimensions.
#pragma once

#include <optional>

#include "ir/expr.h"

namespace ingot::importer::onnx {

// A float made from dimensions. Exporters spell `int(height * 0.5)` with those.
struct Quotient {
  // What the float that a run would compute has in common with the true quotient.
  enum class Shares { Value, FloorAndCeiling, Floor };
  Size numerator, denominator = 1;  // the second is positive
  Shares shares = Shares::Value;
};

// Integers and booleans are Sizes.
using Number = std::variant<Size, double, Quotient>;

// Exactly what a run would give. Nothing where that cannot be shown.
std::optional<Number> compute(ir::Fn fn, DType dtype, const std::vector<Number>& arguments);
std::optional<Size> as_whole(const Number& number);
std::optional<double> as_constant(const Number& number);
Number element_of(const HostTensor& tensor, int64_t index);

}  // namespace ingot::importer::onnx
