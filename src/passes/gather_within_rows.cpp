// A gather takes its indexed axes first, so `x[:, columns]` comes as a gather of transposed data, where each
// load touches a row of its own. Here the other axes become indices too, which keeps the result in rows.
// The same elements are read, so it is exact.
#include <algorithm>

#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

bool indexes_within_rows(const Node& gather) {
  const Value& data = gather.inputs[0];
  const auto* turned = data->as<op::Permute>();
  if (turned == nullptr || data->is_constant) return false;
  const Node& source = *data->inputs[0];
  const auto* input = source.as<op::Input>();
  if (input != nullptr && !input->order.empty()) return false;
  // Only where the last axes are indexed do users want the result with the others first.
  const auto count = std::ssize(gather.inputs) - 1;
  return *std::min_element(turned->order.begin(), turned->order.begin() + count) == source.rank() - count &&
         source.shape.back() != 1 && product({data->shape.begin() + count, data->shape.end()}).max() > 1;
}

}  // namespace

void gather_within_rows(Graph& graph) {
  if (!graph.counted.empty()) return;  // a counted axis must lead its indices
  rewrite(graph, [](const Value& /*old*/, const Value& node) {
    if (!node->is<op::Gather>() || !indexes_within_rows(*node)) return node;
    const Value& data = node->inputs[0];
    const int count = static_cast<int>(node->inputs.size()) - 1, others = data->rank() - count;
    std::vector<Value> indices(data->rank());
    const std::vector<int>& sources = data->as<op::Permute>()->order;
    for (int axis = 0; axis < count; ++axis) indices[sources[axis]] = node->inputs[1 + axis];
    for (int i = 0; i < others; ++i)
      indices[sources[count + i]] = along(iota(data->shape[count + i]), i, node->rank());
    const Value rows = gather(data->inputs[0], indices, node->as<op::Gather>()->wrap_negative);
    std::vector<int> order = all_axes(node);
    std::rotate(order.begin(), order.begin() + others, order.end());
    return permuted(stored_as(rows, node->dtype), order);
  });
}

}  // namespace ingot::passes
