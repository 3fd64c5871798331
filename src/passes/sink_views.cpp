// Moves reshapes and permutations past the nodes that do not care about them. Pointwise work then sits right
// on the node that feeds it, ready to fuse, and the permutations around each convolution meet and cancel,
// which leaves a CNN channels-last throughout.
// Only the order of a sum can change. An argmax over several axes stays, since it counts in their order.
#include <algorithm>

#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

// Reshapes and permutations, outermost first, and the value under them.
struct Chain {
  std::vector<Value> views;
  Value root;
};

// Views that do not cancel pile up as they sink. Past this many they stay, or the pass would be quadratic.
constexpr size_t kMostViews = 8;

Chain chain_of(const Value& x) {
  Chain chain{{}, x};
  for (; only_reorders(chain.root); chain.root = chain.root->inputs[0]) {
    if (chain.views.size() == kMostViews) return {{}, x};
    chain.views.push_back(chain.root);
  }
  return chain;
}

bool is_computed(const Value& x) { return !x->is_constant && !x->is_leaf() && !x->is<op::Broadcast>(); }

// The operand that is ready last sets the layout, since only it can take the work into its kernel.
Value leader_of(const Node& node, Depths& depths) {
  Value leader;
  for (const Value& input : node.inputs) {
    if (is_computed(chain_of(input).root) && (!leader || depths.of(input) > depths.of(leader)))
      leader = input;
  }
  return leader;
}

Value sink_past_pointwise(const Value& node, const Chain& chain) {
  Node moved = *node;
  moved.shape = chain.root->shape;
  for (Value& input : moved.inputs) {
    if (input == chain.views.front()) {
      input = chain.root;
      continue;
    }
    for (const Value& view : chain.views) {
      const auto* order = view->as<op::Permute>();
      input =
          order != nullptr ? permuted(input, inverse(order->order)) : reshaped(input, view->inputs[0]->shape);
    }
  }
  Value result = make_node(std::move(moved));
  for (auto view = chain.views.rbegin(); view != chain.views.rend(); ++view)
    result = apply_view(**view, result);
  return result;
}

std::vector<int> mapped(std::vector<int> axes, const std::vector<int>& order) {
  for (int& axis : axes) axis = order[axis];
  std::sort(axes.begin(), axes.end());
  return axes;
}

// The node's attributes for operands from under the permutation. False if it should stay where it is.
bool unpermute_attributes(Op& op, const std::vector<int>& order) {
  if (auto* concat = std::get_if<op::Concat>(&op)) {
    concat->axis = order[concat->axis];
    return true;
  }
  if (auto* pad = std::get_if<op::Pad>(&op)) {
    const op::Pad outer = *pad;
    for (size_t i = 0; i < order.size(); ++i) {
      pad->before[order[i]] = outer.before[i];
      pad->after[order[i]] = outer.after[i];
    }
    return true;
  }
  if (auto* reduce = std::get_if<op::Reduce>(&op)) {
    reduce->axes = mapped(reduce->axes, order);
    return reduce->kind < Reduction::ArgMin || reduce->axes.size() == 1;
  }
  if (auto* norm = std::get_if<op::Normalize>(&op)) {
    norm->axes = mapped(norm->axes, order);
    return !norm->axes.empty() && norm->axes.back() + 1 == std::ssize(order);
  }
  return false;
}

Value sink_permutation(const Value& node, const std::vector<int>& order) {
  Node moved = *node;
  if (!unpermute_attributes(moved.op, order)) return node;
  for (Value& input : moved.inputs) input = permuted(input, inverse(order));
  for (size_t i = 0; i < order.size(); ++i) moved.shape[order[i]] = node->shape[i];
  return permuted(make_node(std::move(moved)), order);
}

}  // namespace

void sink_views(Graph& graph) {
  Depths depths;
  rewrite(graph, [&](const Value& /*old*/, const Value& node) {
    depths.of(node);  // in order, which keeps the recursion shallow
    const Value leader = node->is_view() ? nullptr : leader_of(*node, depths);
    if (!leader) return node;
    if (node->is<op::Pointwise>()) {
      const Chain chain = chain_of(leader);
      return chain.views.empty() ? node : sink_past_pointwise(node, chain);
    }
    const auto* order = leader->as<op::Permute>();
    return order != nullptr ? sink_permutation(node, order->order) : node;
  });
}

}  // namespace ingot::passes
