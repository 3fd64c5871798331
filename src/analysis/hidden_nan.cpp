#include <algorithm>
#include <unordered_set>

#include "analysis/independence.h"

namespace ingot::analysis {

using namespace ir;

namespace {

// The expression of a pointwise node or an epilogue. An epilogue's first operand, its node's result, is null.
struct Formula {
  explicit Formula(const Node& node)
      : instructions(node.expr().instructions), operands(node.epilogue.operands) {
    operands.insert(operands.begin(), nullptr);
    if (node.is<op::Pointwise>()) operands = node.inputs;
  }

  std::vector<Instruction> instructions;
  std::vector<Value> operands;
};

bool avoids_zero(const Value& x);

// A constant, or a value that one is added to or bounds, as an epsilon does.
bool avoids_zero(const Formula& formula, const Instruction& instruction) {
  if (instruction.fn == Fn::Scalar) return true;
  if (instruction.fn == Fn::Operand) return avoids_zero(formula.operands[instruction.operand]);
  const auto avoids = [&](int argument) { return avoids_zero(formula, formula.instructions[argument]); };
  if (instruction.fn == Fn::Add || instruction.fn == Fn::Max)
    return std::ranges::any_of(instruction.arguments, avoids);
  if (instruction.fn == Fn::Cast || instruction.fn == Fn::Sqrt) return avoids(instruction.arguments[0]);
  return instruction.fn == Fn::Exp;
}

bool avoids_zero(const Value& x) {
  if (!x || x->is_constant) return x != nullptr;
  if (x->is_view()) return avoids_zero(x->inputs[0]);
  const Formula formula(*x);
  return !formula.instructions.empty() && avoids_zero(formula, formula.instructions.back());
}

bool has_pole(const Formula& formula) {
  return std::ranges::any_of(formula.instructions, [&](const Instruction& instruction) {
    const auto argument = [&](int i) -> const Instruction& {
      return formula.instructions[instruction.arguments[i]];
    };
    if (instruction.fn == Fn::Pow && argument(1).fn == Fn::Scalar) {
      const auto* exponent = std::get_if<double>(&argument(1).scalar);
      if (exponent != nullptr && *exponent >= 0) return false;
    }
    if (instruction.fn == Fn::Log || instruction.fn == Fn::Rsqrt || instruction.fn == Fn::Lgamma ||
        instruction.fn == Fn::Pow)
      return is_float(instruction.dtype) && !avoids_zero(formula, argument(0));
    const bool divides = instruction.fn >= Fn::Div && instruction.fn <= Fn::Remainder;
    return divides && is_float(instruction.dtype) && !avoids_zero(formula, argument(1));
  });
}

bool decides(const Node& node, const Formula& formula) {
  return !is_float(node.dtype) ||
         std::ranges::any_of(formula.instructions, [&](const Instruction& instruction) {
           return !is_float(instruction.dtype) && !instruction.arguments.empty() &&
                  is_float(formula.instructions[instruction.arguments[0]].dtype);
         });
}

}  // namespace

Value find_hidden_nan(const std::vector<Value>& order, const Independence& facts) {
  std::unordered_set<Value> in_padding, in_answer;  // where they may have a NaN
  for (const Value& node : order) {
    const auto reads = [&](const std::unordered_set<Value>& values) {
      return std::ranges::any_of(node->operands(), [&](const Value& x) { return values.contains(x); });
    };
    const Formula formula(*node);
    const bool is_padded = std::ranges::count(facts[node].all(), Role::Length, &Factor::role) > 0;
    if (is_padded && (reads(in_padding) || has_pole(formula))) in_padding.insert(node);
    const bool sums = node->is<op::Reduce>() || node->is<op::MatMul>() || node->is<op::Attention>();
    if (!reads(in_answer) && !(sums && reads(in_padding))) continue;
    if (decides(*node, formula)) return node;
    in_answer.insert(node);
  }
  return nullptr;
}

}  // namespace ingot::analysis
