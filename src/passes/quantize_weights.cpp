// Linear layers keep their weights in 8 or 4 bits, and multiply in their own type. A table that shares such
// weights, as a tied embedding does, is read from the narrow copy too, so no wide one stays on the device.
//
// Under a narrow `precision` it takes the layers of few rows, which gain from nothing else. A
// checkpoint's own narrow weights stay as they are.
#include "ir/term.h"
#include "passes/narrow_weights.h"
#include "passes/norm_folding.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

// A bad index gives NaN, by the scale.
Value gather_narrow(const Node& lookup, const Node& table) {
  const bool wraps = lookup.as<op::Gather>()->wrap_negative;
  const Value scales = scales_of(table);
  const Value rows = gather(elements_of(table), {lookup.inputs[1]}, wraps),
              factors = gather(reshape(scales, {scales->shape[0], 1}), {lookup.inputs[1]}, wraps);
  const Value plain = build(as_type(rows, DType::F32) * factors, lookup.dtype);
  if (lookup.epilogue.expr.empty()) return plain;
  std::vector<Value> operands = lookup.epilogue.operands;
  operands.insert(operands.begin(), plain);
  return stored_as(pointwise(lookup.epilogue.expr, operands), lookup.dtype);
}

}  // namespace

void quantize_weights(Graph& graph, const Quantization& quantization) {
  constexpr int64_t kLargeLayer = 4 << 20;
  const NarrowLayers layers(graph, quantization);
  const auto is_wanted = [&](const Value& node) {
    if (!quantization.weights || !layers.has(node)) return false;
    // With state, all entry points must find the same copy, whatever their rows.
    const bool gains = !graph.states.empty() ||
                       (layers.has_few_rows(node) && product(node->inputs[1]->shape).max() >= kLargeLayer);
    return !quantization.activations ||
           (gains && is_half(node->inputs[1]->dtype) && !layers.is_first(node) && !layers.is_last(node));
  };
  // A last layer's errors reach the result undiluted, and int8 is the most exact.
  const auto type_for = [&](const Value& node) {
    return layers.is_last(node) && !layers.is_first(node) ? DType::Q8 : quantization.weights.value();
  };
  std::unordered_map<Value, Value> by_layer, by_table;
  for (const Value& node : topological_order(graph)) {
    if (!is_linear(*node) || layers.is_kept(*node)) continue;
    const LayerScope scope(node->layers);
    const Value& weights = node->inputs[1];
    if (const Value given = given_weights(weights)) {
      by_layer[node] = given;
    } else if (is_wanted(node)) {
      Value& shared = by_table[before_casts(weights)];
      if (!shared || shared->dtype != weights->dtype) shared = rounded_weights(weights, type_for(node));
      by_layer[node] = make_node(*shared);  // each layer widens them for itself
    }
  }
  rewrite(graph, [&](const Value& old, const Value& node) {
    if (const auto weights = by_layer.find(old); weights != by_layer.end()) {
      std::vector<Value> operands = node->operands();
      operands[1] = weights->second;
      return with_operands(node, operands);
    }
    const bool looks_up = node->is<op::Gather>() && node->inputs.size() == 2 && !node->is_constant;
    const auto table = looks_up ? by_table.find(before_casts(old->inputs[0])) : by_table.end();
    return table != by_table.end() && is_narrow(table->second->inputs[0]->dtype)
               ? gather_narrow(*node, *table->second)
               : node;
  });
}

}  // namespace ingot::passes
