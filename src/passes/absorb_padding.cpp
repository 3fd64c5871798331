// Zeros that are written out around a convolution's input, as for causal or "same" padding, become the
// convolution's own padding, which costs no copy.
#include "ir/rules.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

// The same tensor as a Pad with zeros, where one lies under permutations and added axes. Otherwise null.
Value as_zero_padding(const Value& x) {
  if (const auto* own = x->as<op::Pad>())
    return own->value == 0 && x->dtype == x->inputs[0]->dtype ? x : nullptr;
  const Value under = only_reorders(x) ? as_zero_padding(x->inputs[0]) : nullptr;
  if (!under || !under->is<op::Pad>()) return nullptr;
  const op::Pad& zeros = *under->as<op::Pad>();
  Shape before(x->rank()), after(x->rank()), shape = x->shape;
  const auto* order = x->as<op::Permute>();
  int taken = 0;
  for (int axis = 0; axis < x->rank(); ++axis) {
    const int from = order != nullptr ? order->order[axis] : taken;
    if (from == under->rank() || under->shape[from] != x->shape[axis]) continue;
    before[axis] = zeros.before[from], after[axis] = zeros.after[from],
    shape[axis] = under->inputs[0]->shape[from];
    ++taken;
  }
  if (taken != under->rank() || product(shape) != product(under->inputs[0]->shape)) return nullptr;
  return pad(apply_view({.op = x->op, .shape = shape}, under->inputs[0]), before, after);
}

}  // namespace

void absorb_padding(Graph& graph) {
  constexpr int64_t kMost = 127;  // as in TMA's im2col
  rewrite(graph, [](const Value& /*old*/, const Value& node) {
    const Value image = node->is<op::Convolution>() ? as_zero_padding(node->inputs[0]) : nullptr;
    const auto* zeros = image ? image->as<op::Pad>() : nullptr;
    if (zeros == nullptr) return node;
    Node padded = *node;
    padded.inputs[0] = image->inputs[0];
    auto& op = std::get<op::Convolution>(padded.op);
    const int rank = node->rank();
    bool fits = true;
    const auto add = [&](auto& own, const Size& more) {
      fits = fits && more.is_constant() && (more == 0 || own + more.max() <= kMost);
      if (fits) own += static_cast<int>(more.constant());
    };
    for (const int i : {0, 1}) {
      add(op.window.pad_before.at(i), zeros->before[rank - 3 + i]);
      add(op.window.pad_after.at(i), zeros->after[rank - 3 + i]);
    }
    if (rank == 5) add(op.depth[2], zeros->before[1]), add(op.depth[3], zeros->after[1]);
    const auto is_unpadded = [&](int axis) { return zeros->before[axis] + zeros->after[axis] == 0; };
    fits = fits && is_unpadded(0) && is_unpadded(rank - 1) &&
           (rank == 4 || suits_volume(op, *padded.inputs[0], padded.inputs[1]->shape));
    return fits ? make_node(std::move(padded)) : node;
  });
}

}  // namespace ingot::passes
