// What makes an expression legal.
#include "ir/rules.h"

namespace ingot::ir {
namespace {

bool accepts(Fn fn, DType dtype) {
  if (fn >= Fn::Exp && fn <= Fn::Gelu) return is_float(dtype);
  if (fn == Fn::Not || fn == Fn::And || fn == Fn::Or || fn == Fn::Xor) return !is_float(dtype);
  return true;
}

void check_leaf(const Step& step, const std::vector<DType>& operands) {
  if (step.fn == Fn::Scalar) {
    if (std::holds_alternative<double>(step.scalar) && !is_float(step.dtype)) {
      refuse("the floating-point scalar {} cannot have type {}", std::get<double>(step.scalar), step.dtype);
    }
  } else if (step.operand < 0 || step.operand >= std::ssize(operands)) {
    refuse("an expression reads operand {} of {}", step.operand, operands.size());
  } else if (!mixes(step.dtype, operands[step.operand])) {
    refuse("an expression reads an operand of type {} as {}", operands[step.operand], step.dtype);
  }
}

void check_function(const Step& step, std::vector<DType> arguments) {
  if (step.fn == Fn::Cast || step.fn == Fn::Custom) return;
  if (step.fn == Fn::Select) {
    if (arguments[0] != DType::Bool) refuse("select needs a condition of type bool, not {}", arguments[0]);
    arguments.erase(arguments.begin());
  }
  const DType dtype = arguments.front();
  if (!mixes(dtype, arguments.back())) {
    refuse("{} cannot mix {} and {}; cast one of them", step.fn, dtype, arguments.back());
  }
  if (!accepts(step.fn, dtype)) refuse("{} does not take {}", step.fn, dtype);
  if (!mixes(step.dtype, is_comparison(step.fn) ? DType::Bool : dtype)) {
    refuse("{} of {} cannot give {}", step.fn, dtype, step.dtype);
  }
}

}  // namespace

DType check_expr(const Expr& expr, std::vector<DType> types, const std::vector<Value>& operands,
                 const Shape& shape) {
  for (const Value& operand : operands) {
    if (operand->shape != shape) refuse("an expression over {} has an operand of {}", shape, operand->shape);
    types.push_back(operand->dtype);
  }
  if (expr.empty()) refuse("an expression is empty");
  for (int i = 0; i < std::ssize(expr.steps); ++i) {
    const Step& step = expr.steps[i];
    if (step.fn == Fn::Custom ? step.arguments.empty() : std::ssize(step.arguments) != arity(step.fn)) {
      refuse("{} takes {} arguments, not {}", step.fn, arity(step.fn), step.arguments.size());
    }
    std::vector<DType> arguments;
    for (const int argument : step.arguments) {
      if (argument < 0 || argument >= i) refuse("step {} of an expression reads step {}", i, argument);
      arguments.push_back(expr.steps[argument].dtype);
    }
    arguments.empty() ? check_leaf(step, types) : check_function(step, arguments);
  }
  return expr.steps.back().dtype;
}

}  // namespace ingot::ir
