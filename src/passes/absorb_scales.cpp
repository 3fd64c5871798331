// A number that multiplies or divides an operand of attention or of a matmul moves to their products, where
// it costs no launch, and no longer keeps a projection from merging with its neighbours.
// A literal must be positive and moderate. It assumes that a weight is finite and not zero.
#include "ir/rules.h"
#include "passes/formula.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

constexpr double kLargestScale = 1024;  // a greater one may be there to keep the products in range

struct Scaled {
  Value unscaled;  // under the same views
  Fn fn = Fn::Mul;
  double literal = 0;
  Value tensor;  // one constant element, if there is no literal
};

std::optional<Scaled> scaled_by_number(const Value& x) {
  const Formula y(x);
  auto orders = y.commuted(Fn::Mul);
  if (y.is(Fn::Div)) orders.emplace_back(y[0], y[1]);
  for (const auto& [operand, factor] : orders) {
    const Value source = operand.value(),
                tensor = factor.value() ? without_broadcast(factor.value()) : nullptr;
    if (!source || source->dtype != x->dtype || !is_float(x->dtype) || !contains(x->inputs, source)) continue;
    const Fn fn = y.is(Fn::Div) ? Fn::Div : Fn::Mul;
    if (const auto number = factor.number();
        number && *number >= 1 / kLargestScale && *number <= kLargestScale)
      return Scaled{source, fn, *number};
    if (tensor && tensor->is_constant && product(tensor->shape) == 1 && tensor->dtype == x->dtype)
      return Scaled{source, fn, 0, reshaped(tensor, {})};
  }
  return std::nullopt;
}

// `old` is a node of the old graph, whose users are known.
std::optional<Scaled> scaled_operand(const Value& old, const std::unordered_map<Value, Value>& current,
                                     const Users& users) {
  if (!users.only(old) || old->is_constant) return std::nullopt;
  if (!old->is_view()) return old->is<op::Pointwise>() ? scaled_by_number(current.at(old)) : std::nullopt;
  std::optional<Scaled> found = scaled_operand(old->inputs[0], current, users);
  if (found) found->unscaled = apply_view(*old, found->unscaled);
  return found;
}

// Unchanged if a tensor would give it its first score function, which makes a slower kernel.
Value scaled_attention(const Value& node, size_t operand, const Scaled& scaled) {
  Node changed = *node;
  auto& attention = std::get<op::Attention>(changed.op);
  changed.inputs[operand] = scaled.unscaled;
  if (!scaled.tensor) {
    attention.scale *= scaled.fn == Fn::Div ? 1 / scaled.literal : scaled.literal;
    return make_node(std::move(changed));
  }
  if (attention.score.instructions.size() < 2 || attention.is_packed() || attention.block_size > 0)
    return node;
  const DType wide = computed_as(scaled.tensor->dtype);
  const Value number = cast(scaled.tensor, wide);
  const Value factor = scaled.fn == Fn::Div ? apply(Fn::Div, {full({}, 1.0, wide), number}) : number;
  const Shape& queries = node->inputs[0]->shape;
  changed.inputs.push_back(
      broadcast(factor, {queries[0], queries[1], queries[2], node->inputs[1]->shape[2]}));
  Expr score;
  std::vector<int> operands{score.operand(0, wide)};
  for (size_t i = attention.first_score_input(); i < changed.inputs.size(); ++i)
    operands.push_back(score.operand(static_cast<int>(operands.size()), changed.inputs[i]->dtype));
  operands[0] = score.apply(Fn::Mul, wide, {operands[0], operands.back()});
  score.append(attention.score, operands);
  attention.score = std::move(score);
  return make_node(std::move(changed));
}

Value scaled_product(const Value& node, size_t operand, const Scaled& scaled) {
  std::vector<Value> operands = node->inputs;
  operands[operand] = scaled.unscaled;
  const DType wide = computed_as(node->dtype);
  const Value factor = scaled.tensor ? scaled.tensor : full({}, scaled.literal, wide);
  return stored_as(apply(scaled.fn, {stored_as(with_operands(node, operands), wide), factor}), node->dtype);
}

}  // namespace

void absorb_scales(Graph& graph, const std::optional<Precision>& precision) {
  if (precision && precision->dtype == DType::F16) return;  // the scale may be what makes an operand fit
  const Users users(graph);
  std::unordered_map<Value, Value> current;
  rewrite(graph, [&](const Value& old, Value node) {
    const bool attends = old->is<op::Attention>();
    // A linear layer must stay next to its bias, for the passes that merge and fold it.
    const bool multiplies = old->is<op::MatMul>() && !old->inputs[1]->is_constant;
    for (size_t i = 0; i < 2 && (attends || multiplies) && node->op.index() == old->op.index(); ++i) {
      if (const std::optional<Scaled> scaled = scaled_operand(old->inputs[i], current, users))
        node = attends ? scaled_attention(node, i, *scaled) : scaled_product(node, i, *scaled);
    }
    return current[old] = node;
  });
}

}  // namespace ingot::passes
