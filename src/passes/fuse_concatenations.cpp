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

// The last axis with its halves exchanged.
Value swapped(const Value& x) {
  Shape halves = x->shape;
  halves.back() = floor_div(halves.back(), 2);
  halves.insert(halves.end() - 1, 2);
  return reshaped(slice(reshaped(x, halves), x->rank() - 1, 1, 2, -1), x->shape);
}

// If concat(second, first) exchanges neighbouring runs of one tensor, that as a view. Otherwise null.
Value exchange_of(const Value& second, const Value& first, const Shape& shape) {
  const bool are_pairs = first->shape.back() == 1 && first->is<op::Reshape>() && second->is<op::Reshape>();
  const Value &a = are_pairs ? first->inputs[0] : first, &b = are_pairs ? second->inputs[0] : second;
  const auto *low = a->as<op::Slice>(), *high = b->as<op::Slice>();
  const int axis = a->rank() - 1, step = are_pairs ? 2 : 1;
  if (low == nullptr || high == nullptr || a->inputs[0] != b->inputs[0] || a->shape != b->shape ||
      *high != op::Slice{axis, low->start + (are_pairs ? 1 : a->shape.back()), step} || low->axis != axis ||
      low->step != step)
    return nullptr;
  return swapped(reshaped(slice(a->inputs[0], axis, low->start, 2 * a->shape.back()), shape));
}

Value selected(const Node& node) {
  const int axis = node.as<op::Concat>()->axis;
  const auto read_by = [](const Value& part) {
    return part->is<op::Pointwise>() ? part->inputs : std::vector{part};
  };
  // One load then serves both halves.
  std::array<std::unordered_map<Value, Value>, 2> exchanges;
  for (const Value& second : read_by(node.inputs[0])) {
    for (const Value& first : read_by(node.inputs[1])) {
      if (const Value both = exchange_of(second, first, node.shape))
        exchanges[0][second] = exchanges[1][first] = both;
    }
  }
  ExprBuilder builder;
  Node like = node;
  const int place = builder.operand(broadcast(along(iota(node.shape[axis]), axis, node.rank()), node.shape));
  std::vector<int> arguments{
      builder.apply(Fn::Less, DType::Bool, {place, builder.scalar(node.inputs[0]->shape[axis], DType::I64)})};
  for (size_t half = 0; half < 2; ++half) {
    const Value& part = node.inputs[half];
    const auto twice = [&](const Value& x) {
      return exchanges.at(half).contains(x) ? exchanges.at(half).at(x) : doubled(x, axis);
    };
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
