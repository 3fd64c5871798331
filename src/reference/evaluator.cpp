// Runs a graph node by node.
#include "runtime/evaluator.h"

#include <algorithm>
#include <mutex>
#include <span>
#include <unordered_map>
#include <unordered_set>

#include "base/format.h"
#include "base/interrupt.h"
#include "base/overloaded.h"
#include "ir/rules.h"
#include "reference/primitives.h"
#include "runtime/signature.h"

namespace ingot::reference {
namespace {

using Values = std::unordered_map<const ir::Node*, Tensor>;

std::vector<Tensor> look_up(const std::vector<ir::Value>& nodes, const Values& values) {
  return transformed(nodes, [&](const ir::Value& node) { return values.at(node.get()); });
}

Tensor evaluate_node(const ir::Node& node, const Values& values, const SymbolValues& symbols,
                     bool is_in_place) {
  Call call{node, look_up(node.inputs, values), runtime::evaluate(node.shape, symbols), symbols, is_in_place};
  if (std::ranges::any_of(call.shape, [](int64_t size) { return size < 0; })) {
    call.refuse(formatted("the inputs are too small: its result {} would be {}", node.shape, call.shape));
  }
  const Tensor result = std::visit(
      Overloaded{[&](const ir::op::Input&) { return values.at(&node); },
                 [&](const ir::op::Weight&) { return values.at(&node); },
                 [&](const ir::op::Custom&) -> Tensor { call.refuse("device code cannot run on the CPU"); },
                 [&](const auto& op) { return evaluate(op, call); }},
      node.op);
  if (node.epilogue.expr.empty()) return stored(result, call);
  call.inputs = look_up(node.epilogue.operands, values);
  call.inputs.insert(call.inputs.begin(), result);
  return evaluate(node.epilogue.expr, call);
}

// Nodes in the order to evaluate them, each with the values that nothing after it needs.
class Sequence {
 public:
  Sequence(std::vector<ir::Value> nodes, const std::vector<ir::Value>& kept,
           const std::vector<ir::Value>& in_place = {})
      : nodes_(std::move(nodes)), in_place_(in_place.begin(), in_place.end()), released_(nodes_.size()) {
    std::unordered_map<const ir::Node*, size_t> last_use;
    for (size_t i = 0; i < nodes_.size(); ++i) {
      for (const ir::Value& operand : nodes_[i]->operands()) last_use[operand.get()] = i;
    }
    for (const ir::Value& node : kept) last_use.erase(node.get());
    for (const auto& [node, i] : last_use) released_[i].push_back(node);
  }

  const std::vector<ir::Value>& nodes() const { return nodes_; }

  void run(Values& values, SymbolValues symbols, const std::vector<ir::Counted>& counted = {}) const {
    for (size_t i = 0; i < nodes_.size(); ++i) {
      check_interrupt();
      Tensor result = evaluate_node(*nodes_[i], values, symbols, in_place_.contains(nodes_[i]));
      for (const ir::Counted& dimension : counted) {
        if (dimension.count == nodes_[i]) symbols[dimension.symbol.name] = integers_of(result).at(0);
      }
      values[nodes_[i].get()] = std::move(result);
      for (const ir::Node* node : released_[i]) values.erase(node);
    }
  }

 private:
  std::vector<ir::Value> nodes_;
  std::unordered_set<ir::Value> in_place_;
  std::vector<std::vector<const ir::Node*>> released_;
};

std::vector<ir::Value> nodes_where_constant_is(bool constant, const ir::Graph& graph) {
  std::vector<ir::Value> nodes = topological_order(graph);
  std::erase_if(nodes, [&](const ir::Value& node) { return node->is_constant != constant; });
  return nodes;
}

// The roots, and whatever these nodes read.
std::vector<ir::Value> needed_by(const std::vector<ir::Value>& nodes, const ir::Graph& graph) {
  std::vector<ir::Value> needed = roots_of(graph);
  for (const ir::Value& node : nodes) {
    for (const ir::Value& operand : node->operands()) needed.push_back(operand);
  }
  return needed;
}

class GraphEvaluator final : public runtime::Evaluator {
 public:
  explicit GraphEvaluator(ir::Graph graph)
      : graph_(std::move(graph)),
        run_(nodes_where_constant_is(false, graph_), needed_by({}, graph_), overwrites_in_place(graph_)),
        prepare_(nodes_where_constant_is(true, graph_), needed_by(run_.nodes(), graph_)) {}

  void set_weights(const std::vector<HostTensor>& weights) override {
    if (weights.size() != graph_.weights.size()) {
      fail(ErrorKind::Weight, "the graph has {} weights, not {}", graph_.weights.size(), weights.size());
    }
    const std::lock_guard lock(mutex_);
    for (size_t i = 0; i < weights.size(); ++i) weights_[graph_.weights[i].names[0]] = weights[i];
    constants_.reset();
  }

  void prepare() override { constants(); }

  std::vector<HostTensor> run(const std::vector<HostTensor>& inputs, const SymbolValues& symbols) override {
    const std::vector<ir::Value> leaves = leaves_of(graph_);
    if (inputs.size() != leaves.size())
      fail(ErrorKind::Input, "the graph has {} inputs, not {}", leaves.size(), inputs.size());
    Values values = constants();
    for (size_t i = 0; i < inputs.size(); ++i) {
      const ir::Node& input = *leaves[i];
      if (inputs[i].dtype != input.dtype || inputs[i].shape != runtime::evaluate(input.shape, symbols)) {
        fail(ErrorKind::Input, "input '{}' is {}{}, but must be {}{}", input.as<ir::op::Input>()->name,
             inputs[i].dtype, inputs[i].shape, input.dtype, input.shape);
      }
      values[&input] = Tensor::of(inputs[i]);
    }
    run_.run(values, symbols, graph_.counted);
    std::vector<HostTensor> outputs = transformed(
        graph_.outputs, [&](const ir::Output& output) { return fresh_copy(values.at(output.value.get())); });
    store_states(values, std::span(inputs).subspan(graph_.inputs.size()));
    return outputs;
  }

 private:
  static HostTensor fresh_copy(const Tensor& value) {
    HostTensor result = HostTensor::allocate(value.dtype, value.shape);
    copy(value, Tensor::of(result));
    return result;
  }

  // A next value may be a view of any state, so those are all copied before one is stored.
  void store_states(const Values& values, std::span<const HostTensor> states) const {
    std::vector<std::pair<Tensor, Tensor>> stores;
    for (size_t i = 0; i < states.size(); ++i) {
      const ir::Value& next = graph_.states[i].next;
      if (!next) continue;
      const Tensor& value = values.at(next.get());
      if (value.storage.get() == states[i].data.get() && next->is<ir::op::Overwrite>()) continue;
      const auto holds_it = [&](const HostTensor& state) { return state.data.get() == value.storage.get(); };
      stores.emplace_back(std::ranges::any_of(states, holds_it) ? Tensor::of(fresh_copy(value)) : value,
                          Tensor::of(states[i]));
    }
    for (const auto& [from, to] : stores) copy(from, to);
  }

  Tensor weight(const ir::Node& node) const {
    const std::string& name = node.as<ir::op::Weight>()->name;
    const auto found = weights_.find(name);
    if (found == weights_.end() || !found->second.data || found->second.dtype != node.dtype ||
        found->second.shape != runtime::evaluate(node.shape, {})) {
      fail(ErrorKind::Weight, "weight '{}' is not set to a {}{}; pass it to set_weights", name, node.dtype,
           node.shape);
    }
    return Tensor::of(found->second);
  }

  // The values that depend on weights alone.
  Values constants() {
    const std::lock_guard lock(mutex_);
    if (constants_) return *constants_;
    Values values;
    for (const ir::Value& node : prepare_.nodes()) {
      if (node->is<ir::op::Weight>()) values[node.get()] = weight(*node);
    }
    try {
      prepare_.run(values, {});
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::Input) throw;
      fail(ErrorKind::Weight, "while preparing the weights: {}", error.what());
    }
    // Products read dense operands, so a transposed weight would otherwise be copied on every run.
    for (auto& [node, value] : values) {
      if (node->is<ir::op::Permute>() && !contains(value.strides, 0)) {
        value = dense(value, value.dtype);
      }
    }
    return constants_.emplace(std::move(values));
  }

  ir::Graph graph_;
  Sequence run_, prepare_;
  std::mutex mutex_;
  Weights weights_;
  std::optional<Values> constants_;
};

}  // namespace

void Call::refuse(const std::string& reason) const {
  throw Error(ErrorKind::Input, ir::in_layer(node, reason));
}

}  // namespace ingot::reference

ingot::runtime::Evaluator* ingot_make_evaluator(const std::string& serialized_graph) {
  return new ingot::reference::GraphEvaluator(ingot::ir::deserialize(serialized_graph));
}
