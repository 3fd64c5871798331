// What makes an expression legal.
#include "ir/rules.h"

namespace ingot::ir {
namespace {

bool accepts(Fn fn, DType dtype) {
  if (fn >= Fn::Exp && fn <= Fn::Gelu) return is_float(dtype);
  if (fn == Fn::Not || fn == Fn::And || fn == Fn::Or || fn == Fn::Xor) return !is_float(dtype);
  return true;
}

void check_leaf(const Instruction& instruction, const std::vector<DType>& operands) {
  if (instruction.fn == Fn::Scalar) {
    if (std::holds_alternative<double>(instruction.scalar) && !is_float(instruction.dtype)) {
      refuse("the floating-point scalar {} cannot have type {}", std::get<double>(instruction.scalar),
             instruction.dtype);
    }
  } else if (instruction.operand < 0 || instruction.operand >= std::ssize(operands)) {
    refuse("an expression reads operand {} of {}", instruction.operand, operands.size());
  } else if (!mixes(instruction.dtype, operands[instruction.operand])) {
    refuse("an expression reads an operand of type {} as {}", operands[instruction.operand],
           instruction.dtype);
  }
}

void check_function(const Instruction& instruction, std::vector<DType> arguments) {
  if (instruction.fn == Fn::Cast || instruction.fn == Fn::Custom) return;
  if (instruction.fn == Fn::Select) {
    if (arguments[0] != DType::Bool) refuse("select needs a condition of type bool, not {}", arguments[0]);
    arguments.erase(arguments.begin());
  }
  const DType dtype = arguments.front();
  if (!mixes(dtype, arguments.back())) {
    refuse("{} cannot mix {} and {}; cast one of them", instruction.fn, dtype, arguments.back());
  }
  if (!accepts(instruction.fn, dtype)) refuse("{} does not take {}", instruction.fn, dtype);
  if (!mixes(instruction.dtype, is_comparison(instruction.fn) ? DType::Bool : dtype)) {
    refuse("{} of {} cannot give {}", instruction.fn, dtype, instruction.dtype);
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
  for (int i = 0; i < std::ssize(expr.instructions); ++i) {
    const Instruction& instruction = expr.instructions[i];
    if (instruction.fn == Fn::Custom ? instruction.arguments.empty()
                                     : std::ssize(instruction.arguments) != arity(instruction.fn)) {
      refuse("{} takes {} arguments, not {}", instruction.fn, arity(instruction.fn),
             instruction.arguments.size());
    }
    std::vector<DType> arguments;
    for (const int argument : instruction.arguments) {
      if (argument < 0 || argument >= i)
        refuse("instruction {} of an expression reads instruction {}", i, argument);
      arguments.push_back(expr.instructions[argument].dtype);
    }
    arguments.empty() ? check_leaf(instruction, types) : check_function(instruction, arguments);
  }
  return expr.instructions.back().dtype;
}

}  // namespace ingot::ir
