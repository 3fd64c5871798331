// A fault must not look like a result, since a call on a GPU returns before the host hears of it. A gather of
// floats and packed attention give NaN by themselves. Other faults leave integers or nothing at all, so here
// the float outputs that depend on them are made NaN.
#include <algorithm>
#include <cmath>
#include <set>
#include <unordered_set>

#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

Value all_true(const Value& condition, const Graph& graph) {
  // Past a count, memory holds anything, so only a primitive that takes offsets may sum along its axis.
  for (const Counted& counted : graph.counted) {
    const Size rows(counted.symbol);
    const auto axis =
        std::ranges::find_if(condition->shape, [&](const Size& size) { return divisible(size, rows); });
    if (axis == condition->shape.end() || *axis == 0) continue;
    std::vector<int> order = all_axes(condition);
    std::swap(order[0], order[axis - condition->shape.begin()]);
    const Value failures = cast(apply(Fn::Not, {permuted(condition, order)}), DType::F32);
    const Value each = reshaped(failures, {rows, exact_div(product(condition->shape), rows).value()});
    const Value sums = reduce_sequences(Reduction::Sum, each, pad(counted.count, {1}, {0}, 0));
    return all_true(apply(Fn::Equal, {sums, full({}, Size(0), DType::F32)}), graph);
  }
  const Value flat = reshaped(condition, {product(condition->shape)});
  if (flat->shape[0] == 1) return reshaped(flat, {});
  const Value failures = reduce(Reduction::Sum, cast(apply(Fn::Not, {flat}), DType::I64), {0});
  return reshaped(apply(Fn::Equal, {failures, integer(0)}), {});
}

Value indices_are_valid(const Node& gather, const Graph& graph) {
  Value valid;
  for (size_t axis = 0; axis + 1 < gather.inputs.size(); ++axis) {
    const Value index = cast(gather.inputs[1 + axis], DType::I64);
    const Size& size = gather.inputs[0]->shape[axis];
    const Value least = integer(gather.as<op::Gather>()->wrap_negative ? -size : 0);
    const Value within =
        apply(Fn::And, {apply(Fn::LessEqual, {least, index}), apply(Fn::Less, {index, integer(size)})});
    valid = valid ? apply(Fn::And, {valid, within}) : within;
  }
  return all_true(valid, graph);
}

// Whether its values could be anything that a caller sends. Positions that a kernel found are in range.
bool carries_data(const Node& node, const std::unordered_set<Value>& data) {
  const auto* reduce = node.as<op::Reduce>();
  if (node.dtype == DType::Bool || node.is<op::Sort>() || node.is<op::Search>() ||
      node.is<op::CheckOffsets>() || (reduce != nullptr && reduce->kind >= Reduction::ArgMin))
    return false;
  const auto end = node.is<op::Gather>() ? node.inputs.begin() + 1 : node.inputs.end();
  return node.is<op::Input>() ||
         std::any_of(node.inputs.begin(), end, [&](const Value& x) { return data.contains(x); });
}

// A Bool that is false if the node faults and gives no NaN for it. Null if it cannot.
Value soundness_of(const Value& node, const std::unordered_set<Value>& data, const Graph& graph) {
  if (node->is<op::CheckOffsets>())
    return reshaped(apply(Fn::LessEqual, {full({}, Size(0), DType::I32), slice(node, 0, 0, 1)}), {});
  const auto is_data = [&](const Value& index) { return data.contains(index); };
  const bool may_fault = node->is<op::Gather>() && !is_float(node->dtype) &&
                         std::any_of(node->inputs.begin() + 1, node->inputs.end(), is_data);
  return may_fault ? indices_are_valid(*node, graph) : nullptr;
}

// Under the views, where it can join the kernel that computes `x`.
Value nan_unless(const Value& sound, const Value& x) {
  if (only_reorders(x)) return apply_view(*x, nan_unless(sound, x->inputs[0]));
  return apply(Fn::Select, {sound, x, full({}, double{NAN}, x->dtype)});
}

}  // namespace

void propagate_faults(Graph& graph) {
  std::vector<Value> conditions;
  std::unordered_map<Value, std::set<size_t>> needs;  // the conditions that each node depends on
  std::unordered_set<Value> data, from_inputs;        // what is wrong without any input is so on every call
  for (const Value& node : topological_order(graph)) {
    const LayerScope scope(node->layers);
    const auto* attention = node->as<op::Attention>();
    std::set<size_t>& own = needs[node];
    for (size_t i = 0; i < node->inputs.size(); ++i) {
      const bool is_offsets = attention != nullptr && attention->is_packed() && (i == 3 || i == 4);
      const Value& input = is_offsets && node->inputs[i]->is<op::CheckOffsets>() ? node->inputs[i]->inputs[0]
                                                                                 : node->inputs[i];
      own.insert(needs[input].begin(), needs[input].end());
    }
    if (node->is<op::Input>() ||
        std::ranges::any_of(node->inputs, [&](const Value& x) { return from_inputs.contains(x); }))
      from_inputs.insert(node);
    if (const Value sound = from_inputs.contains(node) ? soundness_of(node, data, graph) : nullptr) {
      own.insert(conditions.size());
      conditions.push_back(sound);
    }
    if (carries_data(*node, data)) data.insert(node);
  }
  std::set<size_t> checks;
  for (const Value& check : graph.checks) {
    const LayerScope scope(check->layers);
    checks.insert(conditions.size());
    conditions.push_back(all_true(check, graph));
  }
  for (Output& output : graph.outputs) {
    const LayerScope scope(output.value->layers);
    std::set<size_t> needed = needs.at(output.value);
    needed.insert(checks.begin(), checks.end());
    Value sound;
    for (const size_t i : needed) sound = sound ? apply(Fn::And, {sound, conditions[i]}) : conditions[i];
    if (sound && is_float(output.value->dtype)) output.value = nan_unless(sound, output.value);
  }
}

}  // namespace ingot::passes
