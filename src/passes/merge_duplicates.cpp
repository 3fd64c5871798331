// Common subexpressions: nodes that do the same to the same operands become one.
#include <cmath>
#include <map>

#include "passes/passes.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

// `==` on doubles takes -0 for 0, which division tells apart.
std::vector<bool> signs_of(const Node& node) {
  std::vector<bool> signs;
  if (const auto* pad = node.as<op::Pad>()) signs.push_back(std::signbit(pad->value));
  const auto* pointwise = node.as<op::Pointwise>();
  for (const Step& step : (pointwise != nullptr ? pointwise->expr : node.epilogue.expr).steps) {
    if (const auto* value = std::get_if<double>(&step.scalar)) signs.push_back(std::signbit(*value));
  }
  return signs;
}

}  // namespace

void merge_duplicates(Graph& graph) {
  std::map<std::vector<Value>, std::vector<Value>> by_operands;
  rewrite(graph, [&](const Value& /*old*/, const Value& node) {
    std::vector<Value>& peers = by_operands[node->operands()];
    for (const Value& peer : peers) {
      if (peer->op == node->op && peer->dtype == node->dtype && peer->shape == node->shape &&
          peer->epilogue.expr == node->epilogue.expr && signs_of(*peer) == signs_of(*node)) {
        return peer;
      }
    }
    peers.push_back(node);
    return node;
  });
}

}  // namespace ingot::passes
