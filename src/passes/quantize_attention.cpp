// Long attention multiplies in 8 bits. Rounding its operands costs a pass over them, and small heads are
// bound by the softmax, so only long sequences with large heads gain. Keys share their scales, so none may be
// hidden: it would move the results of those that cannot see it.
#include "ir/rules.h"
#include "passes/narrow_weights.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

void quantize_attention(Graph& graph, const Quantization& quantization) {
  constexpr int64_t kLong = 3072;
  const NarrowLayers layers(graph, quantization);
  rewrite(graph, [&](const Value& /*old*/, const Value& node) {
    if (!node->is<op::Attention>() || !can_round_attention(*node) || layers.is_kept(*node)) return node;
    const Shape& keys = node->inputs[1]->shape;
    if (std::min(node->shape[2].max(), keys[2].max()) < kLong) return node;
    Node narrow = *node;
    std::get<op::Attention>(narrow.op).is_narrow = true;
    return make_node(std::move(narrow));
  });
}

}  // namespace ingot::passes
