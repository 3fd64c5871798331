// A mask that is constant gives a block layout, so that the kernel skips what it hides and does not read it
// where it hides nothing. The layout depends on weights alone, so it ends up in the prepare plan.
// Only false and minus infinity hide a block, and only where no later instruction of the score could undo
// that.
#include <algorithm>

#include "ir/rules.h"
#include "passes/rewrite.h"
#include "passes/score.h"

namespace ingot::passes {

using namespace ir;

namespace {

constexpr int64_t kBlock = 64;
// A constant bias is seldom a mask, so it must be longer for the look at a layout to cost nothing.
constexpr int64_t kLeastForMask = 256, kLeastForBias = 1024;
constexpr int64_t kMostElements = 1 << 30;  // the prepare plan holds the mask as bytes

bool only_adds_unit_axes(const Node& reshape) {
  Shape from = reshape.inputs[0]->shape, to = reshape.shape;
  std::erase(from, 1);
  std::erase(to, 1);
  return from == to;
}

// The constant that `x` is a corner of, such as `mask[:length, :length]`, at its largest. Else null.
Value at_largest(const Value& x) {
  if (x->is_constant) return x;
  const auto* cut = x->as<op::Slice>();
  const bool is_corner = cut != nullptr
                             ? cut->start.is_constant() && cut->step == 1
                             : x->is<op::Permute>() || (x->is<op::Reshape>() && only_adds_unit_axes(*x));
  const Value source = is_corner ? at_largest(x->inputs[0]) : nullptr;
  if (!source) return nullptr;
  Node view = *x;
  for (Size& size : view.shape) size = size.max();
  if (cut != nullptr && !at_most(cut->start + view.shape[cut->axis], source->shape[cut->axis]).always())
    return nullptr;
  const bool fits = !x->is<op::Reshape>() || product(view.shape) == product(source->shape);
  return fits ? apply_view(view, source) : nullptr;
}

// An instruction of the score as a constant tensor, or null.
Value constant_of(const ExprBuilder& builder, int instruction) {
  auto [expr, operands] = builder.finish(instruction);
  for (Value& operand : operands) {
    operand = at_largest(without_broadcast(operand));
    if (!operand) return nullptr;
  }
  return operands.empty() ? nullptr : pointwise(std::move(expr), std::move(operands));
}

// 1 for each block in which any (Max) or every (Min) element is true.
Value over_blocks(Reduction kind, const Value& x) {
  const Shape blocks = layout_shape(x->shape, kBlock);
  const Value whole = pad(cast(x, DType::U8), Shape(4, 0),
                          {0, 0, blocks[2] * kBlock - x->shape[2], blocks[3] * kBlock - x->shape[3]},
                          kind == Reduction::Min ? 1 : 0);
  return reshape(
      reduce(kind, reshape(whole, {blocks[0], blocks[1], blocks[2], kBlock, blocks[3], kBlock}), {3, 5}),
      blocks);
}

Value with_layout(const Value& node) {
  Score score(node, [](ExprBuilder& builder, const Value& x) { return builder.operand(x); });
  const Shape scores = scores_shape(*node);
  const Shape largest{scores[kQueryAxis].max(), scores[kKeyAxis].max()};
  Value visible, untouched;
  size_t used = 0;
  for (size_t i = score.first_final(); i < score.stages.size(); ++i) {
    const Stage& stage = score.stages[i];
    const bool adds = stage.kind == Stage::Kind::Add;
    if ((!adds && !stage.hides()) ||
        std::min(largest[0].max(), largest[1].max()) < (adds ? kLeastForBias : kLeastForMask))
      continue;
    const Value x = constant_of(score.builder, stage.instruction);
    if (!x || Shape(x->shape.begin() + kQueryAxis, x->shape.end()) != largest ||
        product(x->shape).max() > kMostElements)
      continue;
    const Value shows = adds ? apply(Fn::NotEqual, {x, full({}, kHidden, x->dtype)}) : x;
    const Value keeps = adds ? apply(Fn::Equal, {x, full({}, 0.0, x->dtype)}) : x;
    visible = visible ? apply(Fn::And, {visible, shows}) : shows;
    untouched = untouched ? apply(Fn::And, {untouched, keeps}) : keeps;
    ++used;
  }
  if (!visible) return node;
  Value layout = over_blocks(Reduction::Max, visible);
  if (used == score.stages.size() && score.starts_raw())
    layout = apply(Fn::Add, {layout, over_blocks(Reduction::Min, untouched)});
  const Shape blocks = layout_shape(scores, kBlock);
  for (int axis = 0; axis < 4; ++axis) {
    if (layout->shape[axis] != 1) layout = slice(layout, axis, 0, blocks[axis]);
  }
  score.layout = broadcast(layout, blocks);
  score.op.block_size = kBlock;
  return score.to_node();
}

}  // namespace

void derive_layouts(Graph& graph) {
  rewrite(graph, [](const Value& /*old*/, const Value& node) {
    const auto* attention = node->as<op::Attention>();
    return attention != nullptr && attention->block_size == 0 && !attention->score.empty() ? with_layout(node)
                                                                                           : node;
  });
}

}  // namespace ingot::passes
