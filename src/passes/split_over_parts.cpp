// Pointwise work that alone reads a concatenation is done on each part instead, if the kernel that makes each
// part can take it as its epilogue. Each operand is cut in the same way, so it is exact.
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
  return x->is<op::Concat>() && users.only(x) && std::ranges::all_of(x->inputs, has_room);
}

}  // namespace

void split_over_parts(Graph& graph) {
  if (!graph.counted.empty()) return;
  const Users users(graph);
  rewrite(graph, [&](const Value& old, const Value& node) {
    if (!old->is<op::Pointwise>() || is_epilogue(old, users)) return node;
    const auto found =
        std::ranges::find_if(old->inputs, [&](const Value& x) { return has_room_in_each_part(x, users); });
    if (found == old->inputs.end()) return node;
    const Value& joined = node->inputs[found - old->inputs.begin()];
    const int axis = joined->as<op::Concat>()->axis;
    std::vector<Value> results;
    Size start = 0;
    for (const Value& part : joined->inputs) {
      Node work = *node;
      work.shape = part->shape;
      for (Value& input : work.inputs)
        input =
            input == joined ? part : apply_view({.op = op::Slice{axis, start}, .shape = part->shape}, input);
      results.push_back(make_node(std::move(work)));
      start = start + part->shape[axis];
    }
    return concat(results, axis);
  });
}

}  // namespace ingot::passes
