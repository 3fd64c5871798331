#include "compiler/drop_wide_weights.h"

#include <algorithm>
#include <unordered_set>

#include "base/json.h"
#include "passes/rewrite.h"
#include "runtime/evaluator.h"

namespace ingot::compiler {
namespace {

using ir::Value;
using WeightNames = std::set<std::string>;

// For each constant node, the weights that it is computed from.
using Sources = std::unordered_map<Value, WeightNames>;

void add_sources(const ir::Graph& graph, Sources& sources) {
  for (const Value& node : ir::topological_order(graph)) {
    if (!node->is_constant) continue;
    WeightNames own;
    if (const auto* weight = node->as<ir::op::Weight>()) own.insert(weight->name);
    for (const Value& x : node->operands()) own.insert(sources.at(x).begin(), sources.at(x).end());
    sources[node] = std::move(own);
  }
}

// They include what is folded in before the rounding, such as a batch norm. A checkpoint's own narrow weights
// are left as they are.
WeightNames rounded_sources(const std::vector<Entry>& entries, const Sources& sources) {
  WeightNames floats, rounded;
  for (const ir::Weight& weight : entries[0].graph.weights) {
    if (is_float(weight.dtype) && !is_narrow(weight.dtype)) floats.insert(weight.names[0]);
  }
  const auto add = [&](const Value& elements) {
    const WeightNames& names = sources.at(elements);
    if (std::ranges::any_of(names, [&](const std::string& name) { return floats.contains(name); }))
      rounded.insert(names.begin(), names.end());
  };
  for (const Entry& entry : entries) {
    for (const Value& node : ir::topological_order(entry.graph)) {
      if (node->is<ir::op::Dequantize>() && node->inputs[0]->is_constant) add(node->inputs[0]);
      if (node->is_constant && is_narrow(node->dtype)) add(node);
    }
  }
  return rounded;
}

// The last nodes that are computed from those weights alone, under any views.
std::vector<Value> frontier_of(const std::vector<Entry>& entries, const Sources& sources,
                               const WeightNames& dropped) {
  const auto goes = [&](const Value& x) {
    return x->is_constant && !sources.at(x).empty() && std::ranges::includes(dropped, sources.at(x));
  };
  std::vector<Value> frontier;
  std::unordered_set<Value> seen;
  const auto add = [&](Value x) {
    if (!goes(x)) return;
    while (x->is_view()) x = Value(x->inputs[0]);
    if (seen.insert(x).second) frontier.push_back(x);
  };
  for (const Entry& entry : entries) {
    for (const Value& node : ir::topological_order(entry.graph)) {
      if (!goes(node)) std::ranges::for_each(node->operands(), add);
    }
    std::ranges::for_each(ir::roots_of(entry.graph), add);
  }
  return frontier;
}

std::vector<HostTensor> outputs_on_cpu(const ir::Graph& graph) {
  const std::unique_ptr<runtime::Evaluator> evaluator = runtime::load_evaluator(ir::serialize(graph));
  evaluator->set_weights(transformed(graph.weights, std::mem_fn(&ir::Weight::value)));
  return evaluator->run({}, {});
}

// Adds a weight for each node, and gives what reads it. Nodes that several entries have alike share one.
std::unordered_map<Value, Value> store(const std::vector<Value>& nodes, const Sources& sources,
                                       std::vector<ir::Weight>& weights) {
  ir::Graph all{.weights = weights};
  // Files have no Q8.
  for (const Value& x : nodes)
    all.outputs.push_back({"", x->dtype == DType::Q8 ? ir::cast(x, DType::I8) : x});
  passes::merge_duplicates(all);
  ir::Graph distinct{.weights = weights};
  std::unordered_map<Value, size_t> places;
  std::map<std::string, int> counts;
  for (size_t i = 0; i < nodes.size(); ++i) {
    if (!places.emplace(all.outputs[i].value, distinct.outputs.size()).second) continue;
    const std::string& stem = *sources.at(nodes[i]).rbegin();
    distinct.outputs.push_back({formatted("{}.narrow.{}", stem, counts[stem]++), all.outputs[i].value});
  }
  const size_t first = weights.size();
  for (const HostTensor& value : outputs_on_cpu(distinct))
    weights.push_back(
        {{distinct.outputs[weights.size() - first].name}, value.dtype, value.shape, false, value});
  std::unordered_map<Value, Value> readers;
  for (size_t i = 0; i < nodes.size(); ++i) {
    const ir::LayerScope scope(nodes[i]->layers);
    readers[nodes[i]] =
        ir::cast(ir::weight(weights[first + places.at(all.outputs[i].value)]), nodes[i]->dtype);
  }
  return readers;
}

Value as_given(const Value& x) {
  if (!x->is<ir::op::Dequantize>()) return x;
  ir::Node node = *x;
  std::get<ir::op::Dequantize>(node.op).is_given = true;
  return ir::make_node(std::move(node));
}

}  // namespace

void drop_wide_weights(std::vector<Entry>& entries) {
  Sources sources;
  for (const Entry& entry : entries) add_sources(entry.graph, sources);
  const WeightNames dropped = rounded_sources(entries, sources);
  if (dropped.empty()) return;
  const auto is_dropped = [&](const ir::Weight& weight) { return dropped.contains(weight.names[0]); };
  std::vector<ir::Weight> weights = entries[0].graph.weights;
  std::vector<std::string> names;
  for (const ir::Weight& weight : weights) {
    if (!is_dropped(weight)) continue;
    if (!weight.value.data)
      fail(ErrorKind::Compile,
           "drop_wide_weights rounds '{}' now, but it has no value; load the model's weights first",
           weight.names[0]);
    names.insert(names.end(), weight.names.begin(), weight.names.end());
  }
  const auto readers = store(frontier_of(entries, sources, dropped), sources, weights);
  std::erase_if(weights, is_dropped);
  for (Entry& entry : entries) {
    passes::rewrite(entry.graph, [&](const Value& old, const Value& node) {
      return readers.contains(old) ? readers.at(old) : as_given(node);
    });
    entry.graph.weights = weights;
    ir::verify(entry.graph);
  }
  entries[0].metadata["dropped_weights"] = dump(Json(names));
}

}  // namespace ingot::compiler
