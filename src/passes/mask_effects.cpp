#include "passes/mask_effects.h"

#include "ir/rules.h"
#include "passes/score.h"

namespace ingot::passes {

using namespace ir;

namespace {

constexpr double kLow = -9000;        // the first BERT masks with -10000, which bf16 rounds
constexpr double kAbsorbing = -1e30;  // adding an activation to it changes nothing

// What an instruction makes of a low argument, whatever the other is.
Effect after_low(const Instruction& instruction, const std::vector<Effect>& arguments) {
  const Effect &first = arguments.front(), &last = arguments.back();
  const Effect &low = first.is_low() ? first : last, &other = first.is_low() ? last : first;
  if (!low.is_low() || !is_float(instruction.dtype)) return {};
  const bool keeps_sign = instruction.fn == Fn::Add || (instruction.fn == Fn::Sub && first.is_low());
  if (instruction.fn == Fn::Cast || (keeps_sign && !other.value))
    return {low.value, low.is_exact && (instruction.fn == Fn::Cast || *low.value <= kAbsorbing)};
  if (instruction.fn == Fn::Exp || instruction.fn == Fn::Sigmoid) return {0};
  if (!other.value || (!keeps_sign && instruction.fn != Fn::Mul)) return {};
  const Effect rough{fold(instruction, {first.value, last.value}), false};
  return rough.is_low() ? rough : Effect{};
}

}  // namespace

Effect effect_of(const Instruction& instruction, const std::vector<Effect>& arguments) {
  if (instruction.fn == Fn::Select && arguments[0].value) return arguments[*arguments[0].value != 0 ? 1 : 2];
  const auto exact = transformed(arguments, [](const Effect& argument) { return argument.exact(); });
  if (const Known value = fold(instruction, exact)) return {value};
  if (instruction.fn == Fn::Mul && contains(exact, 0)) return {0};
  return arguments.empty() || instruction.fn == Fn::Select ? Effect{} : after_low(instruction, arguments);
}

bool Effect::is_low() const { return value && *value <= kLow; }

Effect MaskEffects::at(const Value& x, TokenAxes axes, bool is_real) {
  if (x == mask_) return axes == PaddedBatch::axes_in(x->shape, 0, 1) ? Effect{is_real} : Effect{};
  if (const auto* norm = x->as<op::Normalize>(); norm != nullptr && !is_real) {
    const bool weighs_tokens =
        norm->kind == op::Normalize::Kind::Softmax && norm->axes == std::vector{axes.length};
    return weighs_tokens && at(x->inputs[0], axes, false).is_low() ? Effect{0} : Effect{};
  }
  if ((!x->is_view() && !x->is<op::Pointwise>()) || x->shape[axes.length] == 1) return {};
  if (const auto found = known_.find({x, axes, is_real}); found != known_.end()) return found->second;
  const std::optional<InputAxes> inputs = padded_.input_axes(*x, axes);
  if (!inputs) return {};
  std::vector<Effect> operands;
  for (size_t i = 0; i < inputs->size(); ++i)
    operands.push_back(at(x->inputs[i], (*inputs)[i].value(), is_real));
  return known_[{x, axes, is_real}] = x->is_view() ? operands[0] : interpret(x->expr(), operands, effect_of);
}

bool MaskEffects::hides_padding(const Value& attention) {
  const op::Attention& op = *attention->as<op::Attention>();
  const Shape scores = scores_shape(*attention);
  if (op.score.empty() || op.is_packed() || scores[0] != padded_.batch || scores[kKeyAxis] != padded_.length)
    return false;
  std::vector<Effect> operands(1);
  for (size_t i = op.first_score_input(); i < attention->inputs.size(); ++i)
    operands.push_back(at(attention->inputs[i], PaddedBatch::axes_in(scores, 0, kKeyAxis), false));
  return interpret(op.score, operands, effect_of).is_low();
}

Value MaskEffects::among_real_tokens(const Value& attention) {
  const auto read = [&](ExprBuilder& builder, const Value& x) {
    Known value = at(x, PaddedBatch::axes_in(x->shape, 0, kKeyAxis), true).exact();
    if (!value && x->shape[kQueryAxis] == padded_.length)
      value = at(x, PaddedBatch::axes_in(x->shape, 0, kQueryAxis), true).exact();
    if (value != 0 && value != 1) return builder.operand(x);
    return builder.scalar(Size(value == 1 ? 1 : 0), x->dtype);
  };
  return Score(attention, read).to_node();
}

}  // namespace ingot::passes
