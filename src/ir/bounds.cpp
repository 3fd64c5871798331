#include "ir/bounds.h"

#include <algorithm>
#include <cmath>

namespace ingot::ir {
namespace {

Bounds bounds_of_scalar(const Scalar& scalar) {
  if (const auto* size = std::get_if<Size>(&scalar))
    return {static_cast<double>(size->min()), static_cast<double>(size->max())};
  return {std::get<double>(scalar), std::get<double>(scalar)};
}

// Rounding, and the wrapping of a narrow integer, may leave a range. Small whole numbers survive both.
Bounds as_stored(const Bounds& bounds, DType dtype) {
  const double most = std::ldexp(1.0, std::min(traits_of(dtype).digits, 52)) - 1;
  if (dtype == DType::Bool) return {0, 1};
  if (!bounds.lie_within(dtype == DType::U8 ? 0 : -most, most)) return {};
  return {std::floor(bounds.low), std::ceil(bounds.high)};
}

Bounds apply_to_bounds(const Instruction& instruction, const std::vector<Bounds>& x) {
  const bool scales = x.size() == 2 && is_float(instruction.dtype) && x[1].low == x[1].high && x[1].low > 0;
  switch (instruction.fn) {
    case Fn::Scalar:
      return is_float(instruction.dtype) ? bounds_of_scalar(instruction.scalar)
                                         : as_stored(bounds_of_scalar(instruction.scalar), instruction.dtype);
    case Fn::Min: return {std::min(x[0].low, x[1].low), std::min(x[0].high, x[1].high)};
    case Fn::Max: return {std::max(x[0].low, x[1].low), std::max(x[0].high, x[1].high)};
    case Fn::Sigmoid: return {0, 1};
    case Fn::Cast: return as_stored(x[0], instruction.dtype);
    case Fn::Mul: return scales ? Bounds{x[0].low * x[1].low, x[0].high * x[1].low} : Bounds{};
    case Fn::Div: return scales ? Bounds{x[0].low / x[1].low, x[0].high / x[1].low} : Bounds{};
    default: return {};
  }
}

}  // namespace

Bounds bounds_of(const Value& x, int depth) {
  if (x->is_view()) return bounds_of(x->inputs[0], depth);
  if (depth == 0 || x->expr().empty()) return {};
  const bool is_pointwise = x->is<op::Pointwise>();
  std::vector<Bounds> operands(is_pointwise ? 0 : 1);
  for (const Value& operand : is_pointwise ? x->inputs : x->epilogue.operands) {
    // NaN has no bounds once it is an integer.
    operands.push_back(is_float(operand->dtype) == is_float(x->dtype) ? bounds_of(operand, depth - 1)
                                                                      : Bounds{});
  }
  const auto rule = [&](const Instruction& instruction, const std::vector<Bounds>& arguments) {
    return is_float(instruction.dtype) == is_float(x->dtype) ? apply_to_bounds(instruction, arguments)
                                                             : Bounds{};
  };
  return as_stored(interpret(x->expr(), operands, rule), x->dtype);
}

}  // namespace ingot::ir
