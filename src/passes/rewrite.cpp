#include "passes/rewrite.h"

#include <algorithm>

namespace ingot::passes {

using namespace ir;

void rewrite(Graph& graph, const Rule& rule) {
  std::unordered_map<Value, Value> replacements;
  for (const Value& old : topological_order(graph)) {
    const LayerScope scope(old->layers);
    std::vector<Value> operands = old->operands();
    for (Value& operand : operands) operand = replacements.at(operand);
    replacements[old] = rule(old, with_operands(old, std::move(operands)));
  }
  map_roots(graph, [&](const Value& root) { return replacements.at(root); });
}

Value with_operands(const Value& node, std::vector<Value> operands) {
  if (operands == node->operands()) return node;
  if (node->is_view()) return apply_view(*node, operands[0]);
  Node copy = *node;
  const auto split = operands.begin() + std::ssize(copy.inputs);
  copy.inputs.assign(operands.begin(), split);
  copy.epilogue.operands.assign(split, operands.end());
  return make_node(std::move(copy));
}

Users::Users(const Graph& graph) {
  for (const Value& node : topological_order(graph)) {
    for (const Value& operand : node->operands()) {
      std::vector<Value>& users = users_[operand];
      if (users.empty() || users.back() != node) users.push_back(node);
    }
  }
  for (const Value& root : roots_of(graph)) users_[root].push_back(nullptr);
}

int Depths::of(const Value& value) {
  if (value->is_constant) return 0;
  if (const auto found = depths_.find(value); found != depths_.end()) return found->second;
  int depth = 0;
  for (const Value& operand : value->operands()) depth = std::max(depth, of(operand));
  return depths_[value] = depth + (value->is_view() ? 0 : 1);
}

}  // namespace ingot::passes
