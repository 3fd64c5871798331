// Pointwise nodes whose results all flow into one pointwise node become part of its expression. Nothing is
// computed twice, and work on weights alone stays apart, for the prepare plan.
// It assumes that halves need not be rounded in between; round_before_tests.cpp has the exceptions.
#include <algorithm>

#include "passes/expr_builder.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

constexpr int kMostNodes = 64;  // bounds a kernel's registers and parameters

// Whether only a chain of pointwise nodes lies between `x` and a kernel that could take them as its epilogue.
bool ends_kernel(Value x, const Users& users) {
  while (x->is<op::Pointwise>() && users.only(x)) {
    std::vector<Value> varying = x->inputs;
    std::erase_if(varying, [](const Value& input) { return without_broadcast(input)->is_constant; });
    if (varying.size() != 1) return false;
    x = varying[0];
  }
  return takes_epilogue(x->op) && users.only(x);
}

// Of two kernels whose results meet, as a residual block's and its projected shortcut's, one must
// store its own. If the model rounds that to 8 bits, it should be stored in those.
bool is_stored_narrow(const Value& node, const Users& users, Depths& depths) {
  if (!is_narrow(node->dtype) || node->is_constant || !ends_kernel(node, users)) return false;
  for (Value x = node, user = users.only(x); user && user->is<op::Pointwise>(); user = users.only(x = user)) {
    const auto takes_the_rest = [&](const Value& other) {
      return other != x && !other->is_constant && ends_kernel(other, users) &&
             (!other->is<op::Pointwise>() ||
              depths.of(other) + (other == user->inputs[0] ? 1 : 0) > depths.of(x));
    };
    if (std::ranges::any_of(user->inputs, takes_the_rest)) return true;
    if (is_narrow(user->dtype)) break;
  }
  return false;
}

// For each pointwise node, the last node of its group.
std::unordered_map<Value, Value> find_roots(const Graph& graph) {
  const Users users(graph);
  const std::vector<Value> order = topological_order(graph);
  std::unordered_map<Value, Value> roots;
  std::unordered_map<Value, int> sizes;
  Depths depths;
  for (const Value& node : order) depths.of(node);  // in order, which keeps the recursion shallow
  const auto root_of = [&](const Value& user) { return roots.contains(user) ? roots.at(user) : nullptr; };
  for (auto at = order.rbegin(); at != order.rend(); ++at) {
    const Value& node = *at;
    if (!node->is<op::Pointwise>()) continue;
    const std::vector<Value>& next = users.of(node);
    const Value root = root_of(next[0]);
    const bool joins = root && (root->is_constant == node->is_constant || node->inputs.empty()) &&
                       std::ranges::all_of(next, [&](const Value& user) { return root_of(user) == root; }) &&
                       !is_stored_narrow(node, users, depths) && ++sizes[root] < kMostNodes;
    roots[node] = joins ? root : node;
  }
  return roots;
}

}  // namespace

void fuse_pointwise(Graph& graph) {
  const std::unordered_map<Value, Value> roots = find_roots(graph);
  rewrite(graph, [&](const Value& old, const Value& node) {
    if (!old->is<op::Pointwise>()) return node;
    ExprBuilder builder;
    Node like = *node;
    like.layers.clear();
    std::vector<int> operands;
    for (size_t i = 0; i < node->inputs.size(); ++i) {
      const Value& input = node->inputs[i];
      const auto root = roots.find(old->inputs[i]);
      const bool joins = root != roots.end() && root->second != root->first;
      operands.push_back(joins ? builder.inline_node(*input) : builder.operand(input));
      if (joins) add_layers(like.layers, input->layers);
    }
    add_layers(like.layers, node->layers);
    auto [expr, inputs] = builder.finish(builder.append(node->expr(), operands));
    like.op = op::Pointwise{std::move(expr)};
    like.inputs = std::move(inputs);
    return make_node(std::move(like));
  });
}

}  // namespace ingot::passes
