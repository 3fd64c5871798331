// Two halves that would each take a launch to reach their place, as in a rotary embedding, become one
// pointwise node instead: it reads both halves twice over, through views, and selects. That then fuses with
// its user.
// The half that is not selected is dropped, so a NaN in it does not spread.
#include "passes/expr_builder.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

bool is_cheap(const Value& part, const Users& users) {
  constexpr size_t kMostInstructions = 16;  // each is computed twice
  const auto* pointwise = part->as<op::Pointwise>();
  const auto is_slice = [](Value x) {
    while (x->is_view() && !x->is<op::Slice>()) x = x->inputs[0];
    return x->is<op::Slice>();
  };
  if (pointwise == nullptr) return is_slice(part);
  return users.only(part) && pointwise->expr.instructions.size() <= kMostInstructions &&
         !part->inputs.empty() && !is_epilogue(part, users);
}

// `x` twice in a row along the axis.
Value doubled(const Value& x, int axis) {
  Shape single = x->shape, merged = x->shape;
  single.insert(single.begin() + axis, 1);
  Shape both = single;
  both[axis] = 2;
  merged[axis] = merged[axis] * 2;
  return reshaped(broadcast(reshaped(x, single), both), merged);
}

Value selected(const Node& node) {
  const int axis = node.as<op::Concat>()->axis;
  const auto twice = [&](const Value& x) { return doubled(x, axis); };
  ExprBuilder builder;
  Node like = node;
  const int place = builder.operand(broadcast(along(iota(node.shape[axis]), axis, node.rank()), node.shape));
  std::vector<int> arguments{
      builder.apply(Fn::Less, DType::Bool, {place, builder.scalar(node.inputs[0]->shape[axis], DType::I64)})};
  for (const Value& part : node.inputs) {
    const bool computes = part->is<op::Pointwise>();
    arguments.push_back(computes ? builder.inline_node(*part, twice) : builder.operand(twice(part)));
    if (computes) add_layers(like.layers, part->layers);
  }
  return builder.to_node(builder.apply(Fn::Select, node.dtype, arguments), like);
}

}  // namespace

void fuse_concatenations(Graph& graph) {
  const Users users(graph);
  rewrite(graph, [&](const Value& old, const Value& node) {
    if (!old->is<op::Concat>() || old->is_constant || old->inputs.size() != 2 ||
        old->inputs[0]->shape != old->inputs[1]->shape)
      return node;
    // The last axis alone: along another, the halves are far apart and would both be read from memory twice.
    const bool is_inner = old->as<op::Concat>()->axis == old->rank() - 1 && old->shape.back().min() > 0;
    return is_inner && is_cheap(old->inputs[0], users) && is_cheap(old->inputs[1], users) ? selected(*node)
                                                                                          : node;
  });
}

}  // namespace ingot::passes
