#include "compiler/probe.h"

#include <cmath>
#include <set>
#include <unordered_map>

#include "base/format.h"
#include "ir/build.h"
#include "passes/rewrite.h"

namespace ingot::compiler {
namespace {

using ir::Fn;
using ir::Value;
using Twins = std::unordered_map<Value, Value>;

DType wide_type(DType dtype) { return is_half(dtype) ? DType::F32 : dtype; }

void widen_instructions(ir::Expr& expr) {
  for (ir::Instruction& instruction : expr.instructions) instruction.dtype = wide_type(instruction.dtype);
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
    ir::Node node = *old;
    node.dtype = wide_type(node.dtype);
    for (Value& input : node.inputs) input = twins.at(input);
    for (Value& operand : node.epilogue.operands) operand = twins.at(operand);
    widen_instructions(node.expr());
    if (auto* attention = std::get_if<ir::op::Attention>(&node.op)) widen_instructions(attention->score);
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

}  // namespace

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
