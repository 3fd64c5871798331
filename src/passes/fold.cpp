#include "passes/fold.h"

#include <algorithm>
#include <cmath>

namespace ingot::passes {

using ir::Fn;

namespace {

Known compute(const ir::Instruction& instruction, double a, double b) {
  const bool is_bool = instruction.dtype == DType::Bool;
  switch (instruction.fn) {
    case Fn::Cast:
      if (is_bool) return a != 0;
      return a == 0 || std::abs(a) == 1 || std::isinf(a) ||
                     (is_float(instruction.dtype) && bits_of(instruction.dtype) >= 32)
                 ? Known(a)
                 : std::nullopt;
    case Fn::Not: return is_bool ? Known(a == 0) : std::nullopt;
    case Fn::And: return is_bool ? Known(a * b) : std::nullopt;
    case Fn::Or: return is_bool ? Known(std::max(a, b)) : std::nullopt;
    case Fn::Neg: return -a;
    case Fn::Add: return a + b;
    case Fn::Sub: return a - b;
    case Fn::Mul: return a * b;
    case Fn::Equal: return a == b;
    case Fn::NotEqual: return a != b;
    case Fn::Less: return a < b;
    case Fn::LessEqual: return a <= b;
    default: return std::nullopt;
  }
}

}  // namespace

Known scalar_of(const ir::Instruction& instruction) {
  const auto* size = std::get_if<Size>(&instruction.scalar);
  if (size == nullptr) return std::get<double>(instruction.scalar);
  return size->is_constant() ? Known(static_cast<double>(size->constant())) : std::nullopt;
}

Known fold(const ir::Instruction& instruction, const std::vector<Known>& arguments) {
  Known result;
  if (instruction.fn == Fn::Scalar) {
    result = scalar_of(instruction);
  } else if (arguments.empty()) {
    return std::nullopt;
  } else if (instruction.fn == Fn::Select) {
    if (arguments[0]) result = arguments[*arguments[0] != 0 ? 1 : 2];
  } else if (arguments.front() && arguments.back()) {
    result = compute(instruction, *arguments.front(), *arguments.back());
  } else if (instruction.dtype == DType::Bool && (instruction.fn == Fn::And || instruction.fn == Fn::Or)) {
    const double settles = instruction.fn == Fn::Or ? 1 : 0;
    if (arguments.front() == settles || arguments.back() == settles) result = settles;
  }
  // Every integer type holds these two, so nothing has wrapped.
  return is_float(instruction.dtype) || result == 0 || result == 1 ? result : std::nullopt;
}

bool jumps(const ir::Instruction& instruction) {
  return (instruction.fn >= Fn::Floor && instruction.fn <= Fn::Trunc) ||
         (instruction.fn >= Fn::Fmod && instruction.fn <= Fn::Remainder) ||
         (instruction.fn == Fn::Cast && is_integer(instruction.dtype));
}

}  // namespace ingot::passes
