#include "codegen/lower/counted.h"

#include <algorithm>

#include "base/format.h"
#include "ir/attributes.h"
#include "ir/build.h"

namespace ingot::codegen {
namespace {

Size rows_of(const ir::Node& node) {
  if (node.is<ir::op::Attention>()) return node.shape[2];
  const auto first = std::ranges::find_if(node.shape, [](const Size& size) { return size != 1; });
  return first == node.shape.end() ? 1 : *first;
}

// Past the count a kernel may compute on stale memory, which must not be reported as an overflow. So the
// results there become zeros. `node` is `old` at its bound.
void clear_past_count(ir::Node& node, const ir::Node& old, const Symbol& symbol, const ir::Value& count) {
  const auto axis = std::find(old.shape.begin(), old.shape.end(), Size(symbol)) - old.shape.begin();
  if (axis == old.rank()) return;
  auto* pointwise = std::get_if<ir::op::Pointwise>(&node.op);
  ir::Expr& expr = pointwise != nullptr ? pointwise->expr : node.epilogue.expr;
  std::vector<ir::Value>& operands = pointwise != nullptr ? node.inputs : node.epilogue.operands;
  if (expr.empty()) expr.operand(0, node.dtype);
  const int value = static_cast<int>(expr.instructions.size()) - 1;
  const auto read = [&](const ir::Value& x) {
    operands.push_back(ir::broadcast(x, node.shape));
    return expr.operand(static_cast<int>(operands.size()) - (pointwise != nullptr ? 1 : 0), x->dtype);
  };
  Shape along(node.rank(), 1);
  along[axis] = node.shape[axis];
  const int place = expr.apply(ir::Fn::Cast, DType::I32, {read(ir::reshape(ir::iota(along[axis]), along))});
  const int is_live = expr.apply(ir::Fn::Less, DType::Bool, {place, read(ir::reshape(count, {}))});
  expr.apply(ir::Fn::Select, DType::F32, {is_live, value, expr.scalar(0.0, DType::F32)});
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
    for (const ir::Counted& counted : graph.counted) {
      if (!node.overflow.empty() && replacements.contains(counted.count))
        clear_past_count(node, *old, counted.symbol, replacements.at(counted.count));
    }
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
