// Work on the channels of a 1x1 convolution's input moves to its weights, and saves a pass over the image:
//
//   x * scale + shift   as of a batch norm that is no kernel's epilogue, is folded when weights are set;
//   x * gate            as of squeeze-and-excite, gives each image weights of its own, where those are far
//   smaller.
//
// It assumes that the scale and shift are finite. The gate must be provably small, as a sigmoid is.
#include <algorithm>
#include <map>

#include "ir/bounds.h"
#include "ir/rules.h"
#include "passes/formula.h"
#include "passes/rewrite.h"
#include "passes/weight_units.h"

namespace ingot::passes {

using namespace ir;

namespace {

// The operand that `x` combines with a constant for each channel, or null.
Value under_channel_constant(const Value& x, Fn fn, Value& constant) {
  for (const Value& input : x->inputs) {
    if (!input->is_constant && (constant = channel_constant(x, fn, input))) return input;
  }
  return nullptr;
}

// Whether every element is a sum that has been rounded. Data that is only moved or selected stays exact.
bool is_rounded(const Value& x, std::map<Value, bool>& known) {
  if (x->is<op::Convolution>() || x->is<op::MatMul>()) return true;
  if (x->is_constant || x->inputs.empty()) return false;
  if (const auto found = known.find(x); found != known.end()) return found->second;
  const auto rounded = [&](const Value& input) { return is_rounded(input, known); };
  return known[x] = x->is<op::Concat>() ? std::ranges::all_of(x->inputs, rounded)
                                        : std::ranges::any_of(x->inputs, rounded);
}

Value with_folded_affine(const Value& old, const Value& node, const Users& users) {
  // Far from zero, the product errs by a rounding of x. A computed half has had one.
  if (!is_half(old->inputs[0]->dtype)) return nullptr;
  Value scale, shift;
  const Value old_scaled = under_channel_constant(old->inputs[0], Fn::Add, shift);
  if (!old_scaled || !users.only(old_scaled) || is_epilogue(old_scaled, users)) return nullptr;
  const Value old_source = under_channel_constant(old_scaled, Fn::Mul, scale);
  // With other pointwise work before it, the pass over memory would stay.
  if (!old_source || (old_source->is<op::Pointwise>() && users.only(old_source))) return nullptr;
  if (std::map<Value, bool> known; !is_rounded(old_source, known)) return nullptr;
  const Value scaled = under_channel_constant(node->inputs[0], Fn::Add, shift);
  const Value x = scaled ? under_channel_constant(scaled, Fn::Mul, scale) : nullptr;
  if (!x || x->dtype != node->inputs[0]->dtype) return nullptr;
  const Size pixels = x->shape[0] * x->shape[1] * x->shape[2];
  return folded_linear(reshaped(x, {pixels, x->shape[3]}), scale, shift, matrix_of(*node), nullptr);
}

Value with_gated_weights(const Value& node) {
  constexpr int64_t kFewestPixels = 128;  // of a tile, which no longer spans images
  constexpr double kLargestGate = 8;
  const Value& scaled = node->inputs[0];
  const Size &images = node->shape[0], pixels = node->shape[1] * node->shape[2], &channels = scaled->shape[3];
  if (pixels.min() < std::max(kFewestPixels, 2 * node->shape[3].max())) return nullptr;
  for (const auto& [image, factor] : Formula(scaled).commuted(Fn::Mul)) {
    const Value x = image.value(), gate = factor.value() ? without_broadcast(factor.value()) : nullptr;
    if (!x || !gate || x->dtype != scaled->dtype || !contains(scaled->inputs, x) ||
        gate->shape != Shape{images, 1, 1, channels} ||
        !bounds_of(gate).lie_within(-kLargestGate, kLargestGate))
      continue;
    const InUnits units = in_units(matrix_of(*node), nullptr);
    const Value weights =
        stored_as(apply(Fn::Mul, {units.relative, reshaped(gate, {images, 1, channels})}), x->dtype);
    return units.restored(matmul(reshaped(x, {images, pixels, channels}), weights));
  }
  return nullptr;
}

}  // namespace

void fold_input_scales(Graph& graph) {
  if (!graph.counted.empty()) return;
  const Users users(graph);
  rewrite(graph, [&](const Value& old, const Value& node) {
    if (!is_linear_convolution(*old) || !users.only(old->inputs[0]) || !old->inputs[0]->is<op::Pointwise>() ||
        computed_as(old->inputs[0]->dtype) != DType::F32)
      return node;
    Value product = with_folded_affine(old, node, users);
    if (!product) product = with_gated_weights(node);
    return product ? reshaped(stored_as(product, node->dtype), node->shape) : node;
  });
}

}  // namespace ingot::passes
