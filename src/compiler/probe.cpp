#include "compiler/probe.h"

#include <cmath>
#include <set>
#include <unordered_map>

#include "base/format.h"
#include "ir/build.h"
#include "ir/rules.h"
#include "passes/narrow_weights.h"
#include "passes/rewrite.h"
#include "passes/wide_values.h"

namespace ingot::compiler {
namespace {

using ir::Fn;
using ir::Value;
using Twins = std::unordered_map<Value, Value>;

DType wide_type(DType dtype) { return ir::computed_as(dtype); }

// A cast to 8 bits is the model's own, as in QuantizeLinear. Passes only change the type that a node stores.
void widen_instructions(ir::Expr& expr) {
  for (ir::Instruction& each : expr.instructions) {
    if (each.fn != Fn::Cast || !is_narrow(each.dtype)) each.dtype = wide_type(each.dtype);
  }
}

ir::Node widened_node(ir::Node node) {
  node.dtype = wide_type(node.dtype);
  widen_instructions(node.expr());
  if (auto* attention = std::get_if<ir::op::Attention>(&node.op))
    widen_instructions(attention->score), attention->is_narrow = false;
  return node;
}

// A node that widening does not change is its own twin.
Twins wide_twins(const ir::Graph& graph) {
  Twins twins;
  for (const Value& old : ir::topological_order(graph)) {
    const ir::LayerScope scope(old->layers);
    if (old->is_leaf()) {
      twins[old] = ir::cast(old, wide_type(old->dtype));
      continue;
    }
    if (const auto* narrow = old->as<ir::op::Dequantize>()) {
      twins[old] = narrow->is_given ? ir::stored_as(old, DType::F32)
                                    : ir::reshape(twins.at(passes::before_rounding(*old)), old->shape);
      continue;
    }
    ir::Node node = widened_node(*old);
    for (Value& input : node.inputs) input = twins.at(input);
    for (Value& operand : node.epilogue.operands) operand = twins.at(operand);
    const bool is_same = node.dtype == old->dtype && node.op == old->op &&
                         node.epilogue.expr == old->epilogue.expr && node.operands() == old->operands();
    twins[old] = is_same ? old : ir::make_node(std::move(node));
  }
  return twins;
}

Value statistics_of(const Value& narrow, const Value& wide) {
  // The padding gives the maximum of an empty tensor a value.
  const auto flat = [](const Value& x) {
    return ir::pad(ir::cast(ir::reshape(x, {product(x->shape)}), DType::F64), {0}, {1});
  };
  const Value got = flat(narrow), expected = flat(wide);
  const Value zero = ir::full({}, 0.0, DType::F64), infinity = ir::full({}, double{INFINITY}, DType::F64);
  const auto is_finite = [&](const Value& x) {
    return ir::apply(Fn::Less, {ir::apply(Fn::Abs, {x}), infinity});
  };
  const auto sum = [](const Value& x) { return ir::reduce(ir::Reduction::Sum, x, {0}); };
  const auto squares = [&](const Value& x) { return sum(ir::apply(Fn::Mul, {x, x})); };
  const Value counts = is_finite(expected), kept = ir::apply(Fn::And, {counts, is_finite(got)});
  const Value finite = ir::apply(Fn::Select, {counts, expected, zero});
  return ir::concat({squares(ir::apply(Fn::Select, {kept, ir::apply(Fn::Sub, {got, expected}), zero})),
                     squares(finite), ir::reduce(ir::Reduction::Max, ir::apply(Fn::Abs, {finite}), {0}),
                     sum(ir::cast(ir::apply(Fn::Xor, {counts, kept}), DType::F64))},
                    0);
}

bool multiplies_narrow(const ir::Node& node) {
  if (const auto* attention = node.as<ir::op::Attention>()) return attention->is_narrow;
  return passes::factors_of(node) == 2 &&
         (is_narrow(node.inputs[1]->dtype) || node.inputs[1]->is<ir::op::Dequantize>());
}

// The twin of a layer, on operands that are rounded as its own are.
Value rounded_alone(const Value& layer, const Twins& twins) {
  if (layer->is<ir::op::Attention>()) {
    ir::Node twin = *twins.at(layer);
    twin.op = layer->op;
    for (Value& input : twin.inputs) input = ir::cast(input, layer->inputs[0]->dtype);
    return ir::make_node(std::move(twin));
  }
  std::vector<Value> operands = twins.at(layer)->operands();
  for (int i = 0; i < 2; ++i) {
    const Value& own = layer->inputs[i];
    if (is_narrow(own->dtype)) operands[i] = ir::cast(ir::cast(operands[i], own->dtype), DType::F32);
    if (own->is<ir::op::Dequantize>()) operands[i] = ir::stored_as(own, DType::F32);
  }
  return passes::with_operands(twins.at(layer), operands);
}

Value clipping_of(const Value& narrow, const Value& wide) {
  const double limit = is_narrow(narrow->dtype) ? largest_narrow(narrow->dtype) * 1.004 : INFINITY;
  const Value sizes = ir::apply(Fn::Abs, {ir::reshape(wide, {product(wide->shape)})});
  const Value is_clipped = ir::apply(Fn::Less, {ir::full({}, limit, DType::F32), sizes});
  return ir::concat({ir::reduce(ir::Reduction::Sum, ir::cast(is_clipped, DType::F64), {0}),
                     ir::full({1}, product(wide->shape), DType::F64)},
                    0);
}

}  // namespace

std::optional<ir::Graph> rounded_one_by_one(const ir::Graph& graph) {
  const Twins twins = wide_twins(graph);
  ir::Graph all = graph;
  // Stores to the state would work in place, on what the copies still read.
  for (ir::State& state : all.states) state.next = nullptr;
  all.checks.clear();
  all.outputs.clear();
  const std::vector<Value> order = ir::topological_order(graph);
  for (auto layer = order.begin(); layer != order.end(); ++layer) {
    const ir::Node& node = **layer;
    if (!multiplies_narrow(node)) continue;
    const ir::LayerScope scope(node.layers);
    Twins changed{{*layer, rounded_alone(*layer, twins)}};
    const auto now = [&](const Value& x) { return changed.contains(x) ? changed.at(x) : twins.at(x); };
    for (auto later = layer + 1; later != order.end(); ++later) {
      const std::vector<Value> operands = (*later)->operands();
      if (std::ranges::none_of(operands, [&](const Value& x) { return changed.contains(x); })) continue;
      ir::Node twin = widened_node(**later);
      for (Value& input : twin.inputs) input = now(input);
      for (Value& operand : twin.epilogue.operands) operand = now(operand);
      changed[*later] = ir::make_node(std::move(twin));
    }
    Value sums = ir::full({2}, 0.0, DType::F64);
    for (const auto& [name, value] : graph.outputs) {
      if (is_float(value->dtype))
        sums = ir::apply(Fn::Add, {sums, ir::slice(statistics_of(now(value), twins.at(value)), 0, 0, 2)});
    }
    all.outputs.push_back({formatted("{} {}", all.outputs.size(), node.layers.empty() ? "" : node.layers[0]),
                           ir::concat({sums, clipping_of(node.inputs[0], twins.at(node.inputs[0]))}, 0)});
  }
  return all.outputs.empty() ? std::nullopt : std::optional(all);
}

std::vector<Probed> probed_values(const ir::Graph& graph) {
  std::vector<Probed> probed;
  std::unordered_map<Value, std::set<int>> origins;
  for (const Value& node : ir::topological_order(graph)) {
    std::set<int> sources;
    for (const Value& operand : node->operands())
      sources.insert(origins[operand].begin(), origins[operand].end());
    if (node->is_leaf() || node->is_constant || node->is_view()) {
      origins[node] = std::move(sources);
    } else {
      origins[node] = {static_cast<int>(probed.size())};
      probed.push_back({node, {sources.begin(), sources.end()}});
    }
  }
  for (const ir::Output& output : graph.outputs) {
    for (const int origin : origins[output.value]) probed[origin].is_output = true;
  }
  return probed;
}

ir::Graph without_overflow_checks(ir::Graph graph) {
  passes::rewrite(graph, [](const Value& /*old*/, const Value& node) {
    if (node->overflow.empty()) return node;
    ir::Node unchecked = *node;
    unchecked.overflow.clear();
    return ir::make_node(std::move(unchecked));
  });
  return graph;
}

ir::Graph widened(ir::Graph graph) {
  ir::map_roots(graph, [twins = wide_twins(graph)](const Value& root) { return twins.at(root); });
  // State keeps its type, so the next call reads it as it would be stored.
  for (ir::State& state : graph.states) {
    if (!state.next) continue;
    const ir::LayerScope scope(state.next->layers);
    state.next = ir::cast(state.next, state.now->dtype);
  }
  return graph;
}

ir::Graph compared_with_widened(const ir::Graph& graph) {
  const Twins twins = wide_twins(graph);
  ir::Graph both = graph;
  both.checks.clear();
  both.outputs.clear();
  for (const Probed& probed : probed_values(graph)) {
    const ir::LayerScope scope(probed.node->layers);
    both.outputs.push_back(
        {formatted("{}", both.outputs.size()), statistics_of(probed.node, twins.at(probed.node))});
  }
  return both;
}

std::optional<ir::Graph> cut_at(const ir::Graph& graph, size_t probed) {
  const Value node = probed_values(graph).at(probed).node;
  for (const Symbol& symbol : product(node->shape).symbols()) {
    if (!contains(graph.symbols, symbol)) return std::nullopt;
  }
  ir::Graph cut = graph;
  cut.checks.clear();
  cut.outputs = {{"value", node}};
  return cut;
}

}  // namespace ingot::compiler
