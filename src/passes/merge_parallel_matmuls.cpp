// Linear layers that read the same input become one matmul over stacked weights, then slices.
// The stacking depends on weights alone, so it ends up in the prepare plan.
// Each column keeps its own sum. A layer without a bias gets zeros, which can only turn -0 into 0.
#include <algorithm>

#include "ir/rules.h"
#include "passes/norm_folding.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

struct Linear {
  Value matmul, bias, result;  // bias may be null
};

// A layer with more pointwise work after its bias stays alone: merged, it would lose that epilogue.
std::optional<Linear> mergeable(const Value& node, const Users& users) {
  if (!node || !is_linear(*node)) return std::nullopt;
  Linear linear{node, channel_constant(users.only(node), Fn::Add, node), node};
  if (linear.bias) linear.result = users.only(node);
  const std::vector<Value>& next = users.of(linear.result);
  const bool has_epilogue =
      std::ranges::all_of(next, [](const Value& user) { return user && user->is<op::Pointwise>(); });
  // Every slice must start on a boundary that vector loads and TMA accept.
  if (has_epilogue || !divisible(node->shape[1], 8) || linear.result->dtype != node->dtype)
    return std::nullopt;
  return linear;
}

std::vector<Linear> siblings_of(const Linear& linear, const Users& users) {
  std::vector<Linear> siblings;
  const Value& input = linear.matmul->inputs[0];
  for (const Value& user : users.of(input)) {
    const std::optional<Linear> other = mergeable(user, users);
    if (other && user->inputs[0] == input && user->dtype == linear.matmul->dtype) siblings.push_back(*other);
  }
  return siblings;
}

Value stack(const Value& input, const std::vector<Linear>& siblings) {
  std::vector<std::string> layers;
  for (const Linear& linear : siblings) add_layers(layers, linear.matmul->layers);
  const LayerScope scope(layers);
  const auto biased = std::ranges::find_if(siblings, [](const Linear& one) { return one.bias != nullptr; });
  const DType dtype = siblings[0].matmul->dtype;
  std::vector<Value> weights, biases;
  for (const Linear& linear : siblings) {
    weights.push_back(linear.matmul->inputs[1]);
    const DType wide = computed_as(dtype);
    if (biased == siblings.end()) continue;
    biases.push_back(linear.bias ? cast(linear.bias, wide) : full({linear.matmul->shape[1]}, Size(0), wide));
  }
  const Value product = stored_as(matmul(input, concat(weights, 0)), dtype);
  return biases.empty() ? product : stored_as(apply(Fn::Add, {product, concat(biases, 0)}), dtype);
}

}  // namespace

void merge_parallel_matmuls(Graph& graph) {
  const Users users(graph);
  std::unordered_map<Value, Value> slices;
  rewrite(graph, [&](const Value& old, const Value& node) {
    if (const std::optional<Linear> linear = mergeable(old, users);
        linear && !slices.contains(linear->result)) {
      const std::vector<Linear> siblings = siblings_of(*linear, users);
      if (siblings.size() > 1) {
        const Value merged = stack(node->inputs[0], siblings);
        Size start = 0;
        for (const Linear& sibling : siblings) {
          slices[sibling.result] = slice(merged, 1, start, sibling.result->shape[1]);
          start = start + sibling.result->shape[1];
        }
      }
    }
    const auto found = slices.find(old);
    return found != slices.end() ? found->second : node;
  });
}

}  // namespace ingot::passes
