// Pointwise work that alone reads a concatenation is done on each part instead, if the kernel that makes each
// part can take it as its epilogue. Each operand is cut in the same way, so it is exact.
//
// After RMS norms it may also read the concatenation through views within its rows, as a rotary embedding
// does in joint attention over text and image. Each norm's kernel then does that work.
#include <algorithm>

#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

bool has_room_in_each_part(const Value& x, const Users& users) {
  const auto has_room = [&](const Value& part) {
    return users.only(part) && !part->is_constant && std::ranges::count(x->inputs, part) == 1 &&
           (part->is<op::Pointwise>() ? is_epilogue(part, users) : takes_epilogue(part->op));
  };
  return std::ranges::all_of(x->inputs, has_room);
}

bool is_rms_norm(const Value& x) {
  const auto* norm = x->as<op::Normalize>();
  return norm != nullptr ? norm->kind == op::Normalize::Kind::Rms
                         : x->is<op::Pointwise>() && std::ranges::any_of(x->inputs, [](const Value& input) {
                             return input->is<op::Normalize>() && is_rms_norm(input);
                           });
}

bool reshapes_or_slices(const Value& x) { return x && (x->is<op::Reshape>() || x->is<op::Slice>()); }

Value under_views(Value x) {
  while (reshapes_or_slices(x)) x = Value(x->inputs[0]);
  return x;
}

// Whether only `work` reads `x`, directly or through views that leave the axes up to `axis` alone.
bool feeds_only(const Value& x, const Value& work, int axis, const Users& users) {
  return std::ranges::all_of(users.of(x), [&](const Value& user) {
    if (!reshapes_or_slices(user)) return user == work;
    const auto* cut = user->as<op::Slice>();
    return user->rank() > axis && (cut == nullptr || cut->axis > axis) &&
           std::equal(x->shape.begin(), x->shape.begin() + axis + 1, user->shape.begin()) &&
           feeds_only(user, work, axis, users);
  });
}

bool can_split(const Value& work, const Value& input, const Users& users) {
  const Value x = under_views(input);
  if (!x->is<op::Concat>() || !has_room_in_each_part(x, users)) return false;
  return (x == input && users.only(x)) || (std::ranges::all_of(x->inputs, is_rms_norm) &&
                                           feeds_only(x, work, x->as<op::Concat>()->axis, users));
}

// The views that `x` takes of a concatenation, taken of one part.
Value same_views(const Value& x, const Value& part, int axis) {
  if (!reshapes_or_slices(x)) return part;
  Shape shape = x->shape;
  shape[axis] = part->shape[axis];
  return apply_view({.op = x->op, .shape = shape}, same_views(x->inputs[0], part, axis));
}

}  // namespace

void split_over_parts(Graph& graph) {
  if (!graph.counted.empty()) return;
  const Users users(graph);
  rewrite(graph, [&](const Value& old, const Value& node) {
    if (!old->is<op::Pointwise>() || is_epilogue(old, users)) return node;
    const auto found =
        std::ranges::find_if(old->inputs, [&](const Value& x) { return can_split(old, x, users); });
    if (found == old->inputs.end()) return node;
    const Value joined = under_views(node->inputs[found - old->inputs.begin()]);
    const int axis = joined->as<op::Concat>()->axis;
    std::vector<Value> results;
    Size start = 0;
    for (const Value& part : joined->inputs) {
      Node work = *node;
      work.shape[axis] = part->shape[axis];
      for (Value& input : work.inputs)
        input = under_views(input) == joined
                    ? same_views(input, part, axis)
                    : apply_view({.op = op::Slice{axis, start}, .shape = work.shape}, input);
      results.push_back(make_node(std::move(work)));
      start = start + part->shape[axis];
    }
    return concat(results, axis);
  });
}

}  // namespace ingot::passes
