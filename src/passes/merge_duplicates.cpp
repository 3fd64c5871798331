// Common subexpressions: nodes that do the same to the same operands become one.
// It assumes that every node, a custom one too, depends on nothing but its operands.
#include <cmath>

#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

// `==` on doubles takes -0 for 0, which division tells apart.
std::vector<bool> signs_of(const Node& node) {
  std::vector<bool> signs;
  if (const auto* pad = node.as<op::Pad>()) signs.push_back(std::signbit(pad->value));
  for (const Instruction& instruction : node.expr().instructions) {
    if (const auto* value = std::get_if<double>(&instruction.scalar)) signs.push_back(std::signbit(*value));
  }
  return signs;
}

// Equal for equal nodes. It covers what tells apart the many weights, literals and slices of one tensor.
size_t fingerprint(const Node& node) {
  size_t hash = node.op.index();
  const auto add = [&]<class T>(const T& part) { hash = hash * 1000003 + std::hash<T>()(part); };
  for (const Value& operand : node.operands()) add(operand);
  for (const Size& size : node.shape) add(size.max());
  if (const auto* input = node.as<op::Input>()) add(input->name);
  if (const auto* weight = node.as<op::Weight>()) add(weight->name);
  if (const auto* cut = node.as<op::Slice>()) add(cut->start.max());
  for (const Instruction& instruction : node.expr().instructions) {
    const auto* size = std::get_if<Size>(&instruction.scalar);
    size != nullptr ? add(size->max()) : add(std::get<double>(instruction.scalar));
  }
  return hash;
}

}  // namespace

void merge_duplicates(Graph& graph) {
  std::unordered_map<size_t, std::vector<Value>> seen;
  rewrite(graph, [&](const Value& /*old*/, const Value& node) {
    std::vector<Value>& peers = seen[fingerprint(*node)];
    for (const Value& peer : peers) {
      if (peer->op == node->op && peer->operands() == node->operands() && peer->dtype == node->dtype &&
          peer->shape == node->shape && peer->epilogue.expr == node->epilogue.expr &&
          signs_of(*peer) == signs_of(*node)) {
        return peer;
      }
    }
    peers.push_back(node);
    return node;
  });
}

}  // namespace ingot::passes
