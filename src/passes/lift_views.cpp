// Sinking leaves pointwise work on the node that feeds it. Where that node cannot take it as an epilogue, it
// would be a launch of its own: so it goes back past the views, to join the pointwise node that uses it.
// Each operand takes the same views, so it is exact.
#include <unordered_set>

#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

// Whether reshapes and permutations are all that lies between `x` and its one user, a pointwise node, or a
// concatenation, which may become one.
bool leads_to_pointwise(Value x, const Users& users) {
  while (x && only_reorders(x)) x = users.only(x);
  return x && (x->is<op::Pointwise>() || x->is<op::Concat>());
}

}  // namespace

void lift_views(Graph& graph) {
  const Users users(graph);
  std::unordered_set<Value> lifted;  // views of the old graph that have become pointwise nodes
  rewrite(graph, [&](const Value& old, const Value& node) {
    if (!only_reorders(old) || old->is_constant) return node;
    const Value& source = old->inputs[0];
    const bool moves =
        lifted.contains(source) || (source->is<op::Pointwise>() && users.only(source) &&
                                    !is_epilogue(source, users) && leads_to_pointwise(old, users));
    if (!moves || !node->is_view() || !node->inputs[0]->is<op::Pointwise>()) return node;
    Node moved = *node->inputs[0];
    moved.shape = node->shape;
    for (Value& input : moved.inputs) input = apply_view(*node, input);
    lifted.insert(old);
    return make_node(std::move(moved));
  });
}

}  // namespace ingot::passes
