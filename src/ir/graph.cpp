#include "ir/graph.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "ir/rules.h"

namespace ingot::ir {
namespace {

thread_local std::vector<std::string> current_layers;

// Releasing a node releases its inputs. A queue keeps a long chain of them from overflowing the stack.
void release(const Node* node) {
  thread_local std::vector<const Node*>* waiting = nullptr;
  if (waiting != nullptr) return waiting->push_back(node);
  std::vector<const Node*> queue{node};
  waiting = &queue;
  while (!queue.empty()) {
    const std::unique_ptr<const Node> next(queue.back());
    queue.pop_back();
  }
  waiting = nullptr;
}

void expect_new(std::unordered_set<std::string_view>& names, const std::string& name, std::string_view what) {
  if (!names.insert(name).second) fail(ErrorKind::Compile, "two {} are named '{}'", what, name);
}

void verify_names(const Graph& graph) {
  std::unordered_set<std::string_view> symbols, inputs, weights, outputs;
  for (const Symbol& symbol : graph.symbols) expect_new(symbols, symbol.name, "dimensions");
  for (const Counted& counted : graph.counted) expect_new(symbols, counted.symbol.name, "dimensions");
  for (const Value& input : graph.inputs) {
    if (!input->is<op::Input>()) fail(ErrorKind::Compile, "a {} is listed as an input", name_of(input->op));
    expect_new(inputs, input->as<op::Input>()->name, "inputs");
  }
  for (const State& state : graph.states) {
    if (!state.now->is<op::Input>())
      fail(ErrorKind::Compile, "a {} is listed as state", name_of(state.now->op));
    expect_new(inputs, state.name(), "inputs or states");
  }
  for (const Weight& weight : graph.weights) {
    if (weight.names.empty()) fail(ErrorKind::Compile, "a weight of shape {} has no name", weight.shape);
    for (const std::string& name : weight.names) expect_new(weights, name, "weights");
    if (weight.value.data && (weight.value.dtype != weight.dtype || weight.value.shape != weight.shape)) {
      fail(ErrorKind::Weight, "weight '{}' is {}{}, but its value is {}{}", weight.names[0], weight.dtype,
           weight.shape, weight.value.dtype, weight.value.shape);
    }
  }
  for (const Output& output : graph.outputs) expect_new(outputs, output.name, "outputs");
}

void verify_symbols(const Graph& graph, const Size& size) {
  if (size.is_constant()) return;
  for (const Symbol& symbol : size.symbols()) {
    const auto counts = [&](const Counted& counted) { return counted.symbol == symbol; };
    if (!contains(graph.symbols, symbol) && std::ranges::none_of(graph.counted, counts)) {
      refuse("dimension '{}' ({} to {}) is not one of this graph's", symbol.name, symbol.min, symbol.max);
    }
  }
}

void verify_weight(const std::unordered_map<std::string_view, const Weight*>& weights, const Node& node) {
  const std::string& name = node.as<op::Weight>()->name;
  if (!weights.contains(name)) refuse("weight '{}' is not one of this graph's", name);
  const Weight* found = weights.at(name);
  if (node.dtype != found->dtype || node.shape != Shape(found->shape.begin(), found->shape.end())) {
    refuse("weight '{}' is {}{}, but is read as {}{}", name, found->dtype, found->shape, node.dtype,
           node.shape);
  }
}

void verify_state(const std::unordered_map<std::string_view, const Weight*>& weights, const State& state) {
  const Node& now = *state.now;
  if (state.next && (state.next->dtype != now.dtype || state.next->shape != now.shape)) {
    refuse("state '{}' is {}{}, and cannot become {}{}; keep its type and shape", state.name(), now.dtype,
           now.shape, state.next->dtype, state.next->shape);
  }
  if (!state.first.empty()) verify_weight(weights, {op::Weight{state.first}, {}, now.dtype, now.shape});
}

}  // namespace

std::vector<Value> Node::operands() const {
  std::vector<Value> all = inputs;
  all.insert(all.end(), epilogue.operands.begin(), epilogue.operands.end());
  return all;
}

Value make_node(Node node) {
  if (node.layers.empty()) node.layers = current_layers;
  const LayerScope scope(node.layers);
  const std::vector<Value> operands = node.operands();
  if (contains(operands, nullptr)) refuse("{} lacks an input", name_of(node.op));
  check(node);
  const std::vector<Size> sizes = sizes_in(node);
  const auto* narrow = node.as<op::Dequantize>();
  node.is_constant = !node.is<op::Input>() && (narrow == nullptr || !narrow->is_deferred) &&
                     std::ranges::all_of(sizes, [](const Size& x) { return x.is_constant(); }) &&
                     std::ranges::all_of(operands, [](const Value& x) { return x->is_constant; });
  return {new Node(std::move(node)), release};
}

void add_layers(std::vector<std::string>& layers, const std::vector<std::string>& more) {
  for (const std::string& layer : more) {
    if (!contains(layers, layer)) layers.push_back(layer);
  }
}

LayerScope::LayerScope(std::vector<std::string> layers)
    : outer_(std::exchange(current_layers, std::move(layers))) {}
LayerScope::~LayerScope() { current_layers = std::move(outer_); }
const std::vector<std::string>& LayerScope::current() { return current_layers; }

std::vector<Value> leaves_of(const Graph& graph) {
  std::vector<Value> leaves = graph.inputs;
  for (const State& state : graph.states) leaves.push_back(state.now);
  return leaves;
}

std::vector<Value> roots_of(const Graph& graph) {
  std::vector<Value> roots = transformed(graph.counted, std::mem_fn(&Counted::count));
  roots.insert(roots.end(), graph.checks.begin(), graph.checks.end());
  for (const Output& output : graph.outputs) roots.push_back(output.value);
  for (const State& state : graph.states) {
    if (state.next) roots.push_back(state.next);
  }
  return roots;
}

void map_roots(Graph& graph, const std::function<Value(const Value&)>& map) {
  for (Counted& counted : graph.counted) counted.count = map(counted.count);
  for (Value& check : graph.checks) check = map(check);
  for (Output& output : graph.outputs) output.value = map(output.value);
  for (State& state : graph.states) {
    if (state.next) state.next = map(state.next);
  }
}

std::vector<Value> topological_order(const Graph& graph) {
  std::vector<std::pair<Value, bool>> stack;
  std::unordered_set<const Node*> seen;
  std::vector<Value> order;
  for (const Value& root : roots_of(graph)) {
    stack.push_back({root, false});
    while (!stack.empty()) {
      const auto [node, operands_done] = std::move(stack.back());
      stack.pop_back();
      if (operands_done) {
        order.push_back(node);
      } else if (seen.insert(node.get()).second) {
        stack.push_back({node, true});
        const std::vector<Value> operands = node->operands();
        for (size_t i = operands.size(); i-- > 0;) stack.push_back({operands[i], false});
      }
    }
  }
  return order;
}

std::vector<Value> overwrites_in_place(const Graph& graph) {
  if (graph.states.empty()) return {};
  std::unordered_map<Value, int> uses;
  for (const Value& root : roots_of(graph)) ++uses[root];
  for (const Value& node : topological_order(graph)) {
    for (const Value& operand : node->operands()) ++uses[operand];
  }
  std::vector<Value> found;
  for (const auto& [now, next, first] : graph.states) {
    if (next && next->is<op::Overwrite>() && next->inputs[0] == now && uses[now] == 1) found.push_back(next);
  }
  return found;
}

void verify(const Graph& graph) {
  if (graph.outputs.empty() && graph.states.empty())
    fail(ErrorKind::Compile, "the graph has no output; give it at least one");
  verify_names(graph);
  for (const Guard& guard : graph.guards) verify_symbols(graph, guard.condition.margin);
  std::unordered_map<std::string_view, const Weight*> weights;
  for (const Weight& weight : graph.weights) weights[weight.names[0]] = &weight;
  for (const State& state : graph.states) verify_state(weights, state);
  const std::vector<Value> given = leaves_of(graph);
  const std::unordered_set<Value> inputs(given.begin(), given.end());
  std::vector<Value> nodes = topological_order(graph);
  nodes.insert(nodes.end(), given.begin(), given.end());
  for (const Value& node : nodes) {
    const LayerScope scope(node->layers);
    for (const Size& size : sizes_in(*node)) verify_symbols(graph, size);
    if (node->is<op::Weight>()) verify_weight(weights, *node);
    if (node->is<op::Input>() && !inputs.contains(node)) {
      refuse("input '{}' is not one of this graph's", node->as<op::Input>()->name);
    }
  }
}

}  // namespace ingot::ir
