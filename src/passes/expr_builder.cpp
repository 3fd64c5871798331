#include "passes/expr_builder.h"

#include <algorithm>
#include <cmath>

#include "passes/fold.h"
#include "passes/views.h"

namespace ingot::passes {

using namespace ir;

namespace {

template <class T>
int index_in(std::vector<T>& list, const T& item) {
  const auto found = std::find(list.begin(), list.end(), item);
  if (found != list.end()) return static_cast<int>(found - list.begin());
  list.push_back(item);
  return static_cast<int>(list.size()) - 1;
}

bool is_negative_zero(const Instruction& instruction) {
  const auto* value = std::get_if<double>(&instruction.scalar);
  return value != nullptr && *value == 0 && std::signbit(*value);
}

}  // namespace

int ExprBuilder::intern(Instruction instruction) {
  for (int i = 0; i < std::ssize(expr_.instructions); ++i) {
    if (expr_.instructions[i] == instruction &&
        is_negative_zero(expr_.instructions[i]) == is_negative_zero(instruction))
      return i;
  }
  expr_.instructions.push_back(std::move(instruction));
  return static_cast<int>(expr_.instructions.size()) - 1;
}

int ExprBuilder::operand(const Value& value) {
  const Value& source = without_broadcast(value);
  if (const Instruction* filling = filling_of(source)) return scalar(filling->scalar, value->dtype);
  return intern({.fn = Fn::Operand, .dtype = value->dtype, .operand = index_in(operands_, value)});
}

int ExprBuilder::scalar(Scalar value, DType dtype) {
  return intern({.fn = Fn::Scalar, .dtype = dtype, .scalar = std::move(value)});
}

int ExprBuilder::apply(Fn fn, DType dtype, std::vector<int> arguments) {
  const int simpler = simplified(fn, dtype, arguments);
  return simpler >= 0 ? simpler : intern({.fn = fn, .dtype = dtype, .arguments = std::move(arguments)});
}

int ExprBuilder::append(const Expr& expr, const std::vector<int>& operands) {
  return interpret(expr, operands, [&](const Instruction& each, const std::vector<int>& arguments) {
    if (each.fn == Fn::Custom)
      return intern({.fn = each.fn, .dtype = each.dtype, .arguments = arguments, .code = each.code});
    return each.fn == Fn::Scalar ? scalar(each.scalar, each.dtype) : apply(each.fn, each.dtype, arguments);
  });
}

int ExprBuilder::inline_node(const Node& pointwise, const std::function<Value(const Value&)>& map) {
  const auto read = [&](const Value& input) { return operand(map ? map(input) : input); };
  return append(pointwise.expr(), transformed(pointwise.inputs, read));
}

Value ExprBuilder::operand_at(int index) const {
  const Instruction& instruction = expr_.instructions[index];
  return instruction.fn == Fn::Operand ? operands_[instruction.operand] : nullptr;
}

bool ExprBuilder::is_scalar(int index, double value) const {
  const Instruction& instruction = expr_.instructions[index];
  return instruction.fn == Fn::Scalar && scalar_of(instruction) == value;
}

int ExprBuilder::simplified_power(DType dtype, int base, int exponent) {
  if (is_scalar(exponent, 1)) return base;
  if (is_scalar(exponent, 2)) return apply(Fn::Mul, dtype, {base, base});
  if (is_scalar(exponent, 3)) return apply(Fn::Mul, dtype, {apply(Fn::Mul, dtype, {base, base}), base});
  if (is_scalar(exponent, 0.5)) return apply(Fn::Sqrt, dtype, {base});
  return is_scalar(exponent, -0.5) ? apply(Fn::Rsqrt, dtype, {base}) : -1;
}

int ExprBuilder::simplified(Fn fn, DType dtype, const std::vector<int>& arguments) {
  const int a = arguments.front(), b = arguments.back();
  const auto without = [&](double neutral, bool commutes) {
    if (is_scalar(b, neutral)) return a;
    return commutes && is_scalar(a, neutral) ? b : -1;
  };
  const bool is_bool = dtype == DType::Bool;
  switch (fn) {
    // Adding zero to a float is no identity: it turns -0 into 0.
    case Fn::Add:
    case Fn::Sub: return is_float(dtype) ? -1 : without(0, fn == Fn::Add);
    case Fn::Mul:
    case Fn::Div: return without(1, fn == Fn::Mul);
    case Fn::And: return is_bool ? without(1, true) : -1;
    case Fn::Or: return without(0, true);
    case Fn::Pow: return simplified_power(dtype, a, b);
    case Fn::Not: return instruction(a).fn == Fn::Not ? instruction(a).arguments[0] : -1;
    case Fn::Select:
      if (is_scalar(a, 1)) return arguments[1];
      return is_scalar(a, 0) ? b : -1;
    case Fn::LessEqual:
      return is_scalar(a, 0) && operand_at(b) && coordinate_axis(operand_at(b)) ? scalar(Size(1), DType::Bool)
                                                                                : -1;
    case Fn::Cast: {
      const Instruction from = instruction(a);
      if (is_scalar(a, 1) || (is_scalar(a, 0) && !is_negative_zero(from)))
        return scalar(Size(is_scalar(a, 1) ? 1 : 0), dtype);
      if (dtype == DType::F32 && is_storage(from.dtype)) return a;
      // Arithmetic on halves does not round, so a cast to the same half type may still have work to do.
      const bool is_rounded = !is_storage(dtype) || from.fn == Fn::Operand || from.fn == Fn::Cast;
      return from.dtype == dtype && is_rounded ? a : -1;
    }
    default: return -1;
  }
}

ExprBuilder::Result ExprBuilder::finish(int result, const Value& first) const {
  std::vector<bool> needed(result + 1);
  needed[result] = true;
  for (int i = result; i >= 0; --i) {
    for (const int argument : expr_.instructions[i].arguments)
      needed[argument] = needed[argument] || needed[i];
  }
  Result finished;
  if (first) finished.operands.push_back(first);
  std::vector<int> places(result + 1);
  for (int i = 0; i <= result; ++i) {
    if (!needed[i]) continue;
    Instruction instruction = expr_.instructions[i];
    for (int& argument : instruction.arguments) argument = places[argument];
    if (instruction.fn == Fn::Operand)
      instruction.operand = index_in(finished.operands, operands_[instruction.operand]);
    places[i] = static_cast<int>(finished.expr.instructions.size());
    finished.expr.instructions.push_back(std::move(instruction));
  }
  return finished;
}

Value ExprBuilder::to_node(int result, const Node& like) const {
  if (Value same = operand_at(result); same && same->dtype == like.dtype) return same;
  auto [expr, operands] = finish(result);
  return make_node({.op = op::Pointwise{std::move(expr)},
                    .inputs = std::move(operands),
                    .dtype = like.dtype,
                    .shape = like.shape,
                    .layers = like.layers});
}

}  // namespace ingot::passes
