#include "passes/mask_effects.h"

#include <algorithm>

#include "ir/rules.h"
#include "passes/score.h"

namespace ingot::passes {

using namespace ir;

namespace {

constexpr double kLow = -9000;  // the first BERT masks with -10000, which bf16 rounds

Known evaluate(const Expr& expr, const std::vector<Known>& operands) {
  std::vector<Known> values;
  for (const Step& step : expr.steps) {
    std::vector<Known> arguments;
    for (const int argument : step.arguments) arguments.push_back(values[argument]);
    Known value = step.fn == Fn::Operand ? operands[step.operand] : fold(step, arguments);
    const bool passes_low = is_float(step.dtype) && (step.fn == Fn::Add || step.fn == Fn::Cast);
    for (const Known& argument : arguments) {
      if (!value && argument && ((passes_low && *argument <= kLow) || (step.fn == Fn::Mul && *argument == 0)))
        value = argument;
    }
    values.push_back(value);
  }
  return values.back();
}

}  // namespace

Known MaskEffects::at(const Value& x, TokenAxes axes, bool is_real) {
  if (x == mask_) return axes == PaddedBatch::axes_in(x->shape, 0, 1) ? Known(is_real) : std::nullopt;
  if ((!x->is_view() && !x->is<op::Pointwise>()) || x->shape[axes.length] == 1) return std::nullopt;
  if (const auto found = known_.find({x, axes, is_real}); found != known_.end()) return found->second;
  const std::optional<InputAxes> inputs = padded_.input_axes(*x, axes);
  if (!inputs) return std::nullopt;
  std::vector<Known> operands;
  for (size_t i = 0; i < inputs->size(); ++i)
    operands.push_back(at(x->inputs[i], (*inputs)[i].value(), is_real));
  return known_[{x, axes, is_real}] =
             x->is_view() ? operands[0] : evaluate(x->as<op::Pointwise>()->expr, operands);
}

bool MaskEffects::hides_padding(const Value& attention) {
  const op::Attention& op = *attention->as<op::Attention>();
  const Shape scores = scores_shape(*attention);
  if (op.score.empty() || op.is_packed() || scores[0] != padded_.batch || scores[kKeyAxis] != padded_.length)
    return false;
  std::vector<Known> operands{std::nullopt};
  for (size_t i = op.first_score_input(); i < attention->inputs.size(); ++i)
    operands.push_back(at(attention->inputs[i], PaddedBatch::axes_in(scores, 0, kKeyAxis), false));
  return evaluate(op.score, operands).value_or(0) <= kLow;
}

Value MaskEffects::among_real_tokens(const Value& attention) {
  const auto read = [&](ExprBuilder& builder, const Value& x) {
    Known value = at(x, PaddedBatch::axes_in(x->shape, 0, kKeyAxis), true);
    if (!value && x->shape[kQueryAxis] == padded_.length)
      value = at(x, PaddedBatch::axes_in(x->shape, 0, kQueryAxis), true);
    if (value != 0 && value != 1) return builder.operand(x);
    return builder.scalar(Size(value == 1 ? 1 : 0), x->dtype);
  };
  return Score(attention, read).to_node();
}

}  // namespace ingot::passes
