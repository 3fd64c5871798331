#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

#include "base/lists.h"
#include "base/types.h"

namespace ingot::ir {

// Scalar functions, with PyTorch's meaning. Min and Max propagate NaN, Round goes to even, and integer
// arithmetic wraps; an integer divided by zero is 0.
// clang-format off
enum class Fn {
  Operand, Scalar,  // leaves
  Cast,
  Neg, Abs, Not, Floor, Ceil, Round, Trunc,  // Not, And, Or and Xor are bitwise on integers
  Exp, Expm1, Log, Log1p, Sqrt, Rsqrt, Sin, Cos, Tanh, Erf, Sigmoid,  // floats only, up to Gelu
  Tan, Asin, Acos, Atan, Sinh, Cosh, Asinh, Acosh, Atanh, Erfc, Lgamma, Atan2, Gelu,
  Add, Sub, Mul, Min, Max, Pow, And, Or, Xor,
  Div, Fmod,            // round towards zero on integers; Fmod takes the dividend's sign
  FloorDiv, Remainder,  // Remainder takes the divisor's sign
  Equal, NotEqual, Less, LessEqual,
  Custom,  // the user's device code, on any number of arguments
  Select,  // condition, then, else
};
// clang-format on

std::string to_string(Fn fn);  // snake_case
Fn fn_named(std::string_view name);
int arity(Fn fn);  // -1 for any

// Floating-point scalars keep their full value whatever the instruction's type. Integers and booleans are
// Sizes.
using Scalar = std::variant<double, Size>;

// One instruction of an expression. Instructions of type F16 and BF16 compute in fp32 and do not round; only
// Cast and the store of a node's result do. So F16, BF16 and F32 arguments mix freely. Any other arguments of
// an instruction agree in type, Cast and Select's condition aside.
struct Instruction {
  Fn fn = Fn::Scalar;
  DType dtype = DType::F32;
  std::vector<int> arguments;  // earlier instructions
  int operand = 0;             // for Fn::Operand
  Scalar scalar = 0.0;         // for Fn::Scalar
  std::string code;            // for Fn::Custom: a C++ expression in x0, x1, ...
  bool operator==(const Instruction&) const = default;
};

// A scalar function of numbered operands, in SSA form. Its value is its last instruction.
struct Expr {
  std::vector<Instruction> instructions;

  bool empty() const { return instructions.empty(); }
  bool any_of(const auto& predicate) const { return std::ranges::any_of(instructions, predicate); }
  bool all_of(const auto& predicate) const { return std::ranges::all_of(instructions, predicate); }
  // Each appends an instruction and returns its index.
  int append(Instruction instruction);
  int append(const Expr& part, const std::vector<int>& operands);  // an empty part gives its first operand
  int operand(int index, DType dtype) {
    return append({.fn = Fn::Operand, .dtype = dtype, .operand = index});
  }
  int scalar(Scalar value, DType dtype) { return append({.dtype = dtype, .scalar = std::move(value)}); }
  int apply(Fn fn, DType dtype, std::vector<int> arguments) {
    return append({fn, dtype, std::move(arguments)});
  }

  bool operator==(const Expr&) const = default;
};

// Its value over any kind of value. `rule(instruction, arguments)` computes all but the operands.
template <class T, class Rule>
T interpret(const Expr& expr, const std::vector<T>& operands, const Rule& rule) {
  std::vector<T> values;
  for (const Instruction& each : expr.instructions) {
    const std::vector<T> arguments = transformed(each.arguments, [&](int place) { return values[place]; });
    values.push_back(each.fn == Fn::Operand ? operands[each.operand] : rule(each, arguments));
  }
  return values.back();
}

// "gelu(add(x0, x1))", with the given names for the operands.
std::string to_string(const Expr& expr, const std::vector<std::string>& operands);

}  // namespace ingot::ir
