// A fused chain of halves computes in fp32 and rounds once, at its store. That is closer to the true value,
// except where an instruction jumps: `isinf(x * x)` must agree with the product as it would be stored, and
// `(x * 10).long()` with the integer that it rounds to. So such instructions get their arguments rounded.
#include <algorithm>

#include "ir/rules.h"
#include "passes/fold.h"
#include "passes/layer_patterns.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

bool is_zero(const Expr& expr, int place) { return fold(expr.instructions[place], {}) == 0; }

// Whether the instruction at `place` goes to zero as the one at `tested` does.
bool vanishes_with(const Expr& expr, int place, int tested) {
  if (place == tested || is_zero(expr, place)) return true;
  const Instruction& instruction = expr.instructions[place];
  return (instruction.fn == Fn::Mul || instruction.fn == Fn::Neg || instruction.fn == Fn::Expm1) &&
         std::ranges::any_of(instruction.arguments,
                             [&](int each) { return vanishes_with(expr, each, tested); });
}

// Whether a comparison with zero only chooses between branches that meet there, as in leaky ReLU and ELU.
bool is_kink(const Expr& expr, const Instruction& test) {
  const int left = test.arguments[0], right = test.arguments[1];
  if (&test == &expr.instructions.back() || !(is_zero(expr, left) || is_zero(expr, right))) return false;
  const int tested = is_zero(expr, left) ? right : left;
  const auto is_test = [&](int place) { return &expr.instructions[place] == &test; };
  return expr.all_of([&](const Instruction& user) {
    return std::ranges::none_of(user.arguments, is_test) ||
           (user.fn == Fn::Select && vanishes_with(expr, user.arguments[1], tested) &&
            vanishes_with(expr, user.arguments[2], tested));
  });
}

// Rounding takes tiny values to zero, which a cast to bool or `x > 0` sees. It keeps NaN, so `x != x` does
// not.
bool sees_rounding(const Expr& expr, const Instruction& instruction) {
  // ONNX's exporter tests a half for infinity as a double.
  if (instruction.fn == Fn::Cast && instruction.dtype == DType::F64) return true;
  if (!is_comparison(instruction.fn))
    return jumps(instruction) || (instruction.fn == Fn::Cast && instruction.dtype == DType::Bool);
  return instruction.arguments[0] != instruction.arguments[1] && !is_kink(expr, instruction);
}

// A widening cast leaves no instruction, so `abs(x.float())` is an F32 instruction that still holds a half.
const Instruction& without_sign(const Expr& expr, const Instruction& instruction) {
  return instruction.fn == Fn::Abs || instruction.fn == Fn::Neg
             ? without_sign(expr, expr.instructions[instruction.arguments[0]])
             : instruction;
}

// The operands of an epilogue may come straight from a kernel's accumulators.
Expr with_rounded_tests(const Expr& expr, bool operands_are_stored) {
  Expr result;
  std::vector<int> places;
  for (const Instruction& old : expr.instructions) {
    Instruction instruction = old;
    for (int& argument : instruction.arguments) {
      const Instruction& source = without_sign(expr, expr.instructions[argument]);
      const bool is_rounded = !is_half(source.dtype) || source.fn == Fn::Cast || source.fn == Fn::Scalar ||
                              (source.fn == Fn::Operand && operands_are_stored);
      argument = places[argument];
      if (!is_rounded && sees_rounding(expr, old))
        argument = result.apply(Fn::Cast, source.dtype, {argument});
    }
    places.push_back(static_cast<int>(result.instructions.size()));
    result.instructions.push_back(std::move(instruction));
  }
  return result;
}

}  // namespace

void round_before_tests(Graph& graph, const std::set<std::string>& narrowed) {
  rewrite(graph, [&](const Value& /*old*/, const Value& node) {
    if (is_in_layers(*node, narrowed)) return node;  // the model itself does not round there
    Node rounded = *node;
    rounded.expr() = with_rounded_tests(node->expr(), node->is<op::Pointwise>());
    if (auto* attention = std::get_if<op::Attention>(&rounded.op))
      attention->score = with_rounded_tests(attention->score, true);
    const bool is_same = rounded.op == node->op && rounded.epilogue.expr == node->epilogue.expr;
    return is_same ? node : make_node(std::move(rounded));
  });
}

}  // namespace ingot::passes
