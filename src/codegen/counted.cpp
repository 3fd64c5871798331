#include "codegen/counted.h"

#include <algorithm>

#include "base/format.h"
#include "ir/attributes.h"

namespace ingot::codegen {
namespace {

Size rows_of(const ir::Node& node) {
  if (node.is<ir::op::Attention>()) return node.shape[2];
  const auto first =
      std::find_if(node.shape.begin(), node.shape.end(), [](const Size& size) { return size != 1; });
  return first == node.shape.end() ? 1 : *first;
}

}  // namespace

BoundedGraph with_bounds(const ir::Graph& graph) {
  BoundedGraph bounded{graph};
  if (graph.counted.empty()) return bounded;
  std::unordered_map<ir::Value, ir::Value> replacements;
  for (const ir::Value& old : ir::topological_order(graph)) {
    ir::Node node = *old;
    for (ir::Value& input : node.inputs) input = replacements.at(input);
    for (ir::Value& operand : node.epilogue.operands) operand = replacements.at(operand);
    ir::for_each_size(node, [&](Size& size) {
      for (const ir::Counted& counted : graph.counted) size = substitute(size, counted.symbol, counted.bound);
    });
    const ir::Value& value = replacements[old] = ir::make_node(std::move(node));
    // Under a static bound it may have become work for the prepare plan, where nothing is counted.
    for (size_t i = 0; i < graph.counted.size() && !value->is_constant; ++i) {
      if (rows_of(*old) == Size(graph.counted[i].symbol)) bounded.rows[value] = i;
    }
    // It would report the indices past the count, which hold anything.
    if (old->is<ir::op::Gather>() && old->inputs[1]->shape != value->inputs[1]->shape &&
        !bounded.rows.contains(value))
      fail(ErrorKind::Internal, "a gather of {} has counted indices behind its first axis", old->shape);
  }
  ir::map_roots(bounded.graph, [&](const ir::Value& root) { return replacements.at(root); });
  return bounded;
}

}  // namespace ingot::codegen
