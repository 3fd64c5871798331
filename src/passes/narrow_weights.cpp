#include "passes/narrow_weights.h"

#include <algorithm>

#include "ir/packed.h"
#include "ir/rules.h"
#include "ir/term.h"
#include "passes/layer_patterns.h"
#include "passes/norm_folding.h"
#include "passes/views.h"
#include "passes/wide_values.h"

namespace ingot::passes {

using namespace ir;

namespace {

Value in_4_bits(const Value& matrix) {
  constexpr double kLevels = 15;
  const Size &rows = matrix->shape[0], &depth = matrix->shape[1];
  const int64_t group = divisible(depth, 128) ? 128 : divisible(depth, 64) ? 64 : 32;
  const Shape shape{rows, floor_div(depth, group)};
  // In the form that a rewrite would give it, so that entry points can share a transposed matrix's nibbles.
  const Value groups = reshaped(matrix, {rows, shape[1], group});
  const Term low = minimum(wide(reduce(Reduction::Min, groups, {2})), 0.0),
             high = maximum(wide(reduce(Reduction::Max, groups, {2})), 0.0);
  const Value scales = build(maximum(high - low, kLeastPeak) * (1 / kLevels), DType::BF16);
  const Value zeros = build(minimum(call(Fn::Round, {-low / scales}), kLevels), DType::BF16);
  const Term levels = minimum(maximum(call(Fn::Round, {wide(groups) / scales}) + zeros, 0.0), kLevels);
  return pack_weights({.group = group, .is_deferred = true}, reshape(build(levels, DType::U8), matrix->shape),
                      reshape(scales, shape), reshape(zeros, shape), matrix->dtype);
}

bool have_one_form(const Node& a, const Node& b) {
  const auto is_alike = [](const Value& x, const Value& y) {
    return x->dtype == y->dtype && x->shape[1] == y->shape[1];
  };
  return a.op == b.op && std::ranges::equal(a.inputs, b.inputs, is_alike);
}

}  // namespace

Value rounded_weights(const Value& matrix, DType type) {
  if (!is_narrow(type)) return in_4_bits(matrix);
  // Two reductions need no tensor of magnitudes, which for a large weight would set the peak of memory.
  const Term peaks =
      maximum(wide(reduce(Reduction::Max, matrix, {1})), -wide(reduce(Reduction::Min, matrix, {1})));
  const Value scales = build(maximum(peaks, kLeastPeak) / largest_narrow(type));
  return pack_weights({.group = matrix->shape[1].constant(), .is_deferred = true},
                      stored_as(build(wide(matrix) / scales), type), scales, nullptr, matrix->dtype);
}

Value given_weights(const Value& matrix) {
  const Value x = before_casts(matrix);
  const auto* cut = x->as<op::Slice>();
  const bool takes_rows = cut != nullptr ? cut->axis == 0 && cut->step == 1 : x->op == Op(op::Concat{0});
  if (!x->is_constant || x->rank() != 2 || (!takes_rows && !x->is<op::Dequantize>())) return nullptr;
  const std::vector<Value> parts = takes_rows ? transformed(x->inputs, given_weights) : std::vector{x};
  if (contains(parts, nullptr) ||
      !std::ranges::all_of(parts, [&](const Value& part) { return have_one_form(*part, *parts[0]); }))
    return nullptr;
  Node whole{parts[0]->op, {}, matrix->dtype, matrix->shape};
  std::get<op::Dequantize>(whole.op).is_deferred = true;
  for (const int i : {0, 1}) {
    const std::vector<Value> own = transformed(parts, [&](const Value& part) { return part->inputs[i]; });
    whole.inputs.push_back(cut != nullptr   ? slice(own[0], 0, cut->start, x->shape[0])
                           : own.size() > 1 ? concat(own, 0)
                                            : own[0]);
  }
  // The kernel that unpacks nibbles in registers takes halves. That costs one rounding, as a wide weight has.
  if (Value& scales = whole.inputs[1];
      whole.inputs[0]->dtype == DType::I32 && is_half(whole.dtype) && !is_half(scales->dtype))
    scales = cast(scales, whole.dtype);
  return make_node(std::move(whole));
}

Value elements_of(const Node& dequantize) { return slice(dequantize.inputs[0], 1, 0, dequantize.shape[1]); }
Value scales_of(const Node& dequantize) {
  return reshape(slice(dequantize.inputs[1], 1, 0, 1), {dequantize.shape[0]});
}

Value before_casts(Value x) {
  const auto converts = [](const Instruction& each) {
    return each.fn == Fn::Operand || (each.fn == Fn::Cast && is_float(each.dtype) && !is_narrow(each.dtype));
  };
  while (x->is<op::Pointwise>() && x->inputs.size() == 1 && x->expr().all_of(converts))
    x = Value(x->inputs[0]);
  return x;
}

Value before_rounding(const Node& dequantize) {
  Value x = dequantize.inputs[0];
  while (!is_float(x->dtype) || is_narrow(x->dtype) || product(x->shape) != product(dequantize.shape))
    x = Value(x->inputs.at(0));
  return x;
}

NarrowLayers::NarrowLayers(const Graph& graph, const Quantization& quantization)
    : kept_(quantization.kept), has_state_(!graph.states.empty()) {
  const auto separates = [](const Value& x) {
    const auto* norm = x->as<op::Normalize>();
    return !x->is_constant &&
           (factors_of(*x) > 0 || (norm != nullptr && norm->kind <= op::Normalize::Kind::Rms));
  };
  const std::vector<Value> order = topological_order(graph);
  for (const Value& node : order) {
    for (const Value& operand : node->operands()) {
      if (separates(operand) || follows_.contains(operand)) follows_.insert(node);
    }
  }
  // What a cache keeps is read by a later run's attention.
  for (const State& state : graph.states) precedes_.insert(state.next);
  for (auto node = order.rbegin(); node != order.rend(); ++node) {
    if (!separates(*node) && !precedes_.contains(*node)) continue;
    for (const Value& operand : (*node)->operands()) precedes_.insert(operand);
  }
}

bool NarrowLayers::is_kept(const Node& node) const {
  return std::ranges::any_of(kept_, [&](const std::string& pattern) { return names_node(pattern, node); });
}

bool NarrowLayers::has(const Value& node) const {
  constexpr int64_t kLeastSide = 64, kLongestSum = 1 << 16;
  const auto* convolution = node->as<op::Convolution>();
  const bool is_dense = convolution != nullptr && convolution->groups == 1 && convolution->depth.empty() &&
                        !node->is_constant && node->inputs[1]->is_constant;
  if (!is_dense && !is_linear(*node)) return false;
  const Shape& weights = node->inputs[1]->shape;
  const DType dtype = node->inputs[1]->dtype;
  return (is_half(dtype) || dtype == DType::F32) && weights[0].constant() >= kLeastSide &&
         weights.back().constant() >= kLeastSide && divisible(weights.back(), is_dense ? 16 : 32) &&
         product(weights).constant() / weights[0].constant() <= kLongestSum && !is_kept(*node);
}

bool NarrowLayers::has_few_rows(const Value& node) const {
  return product(node->shape).max() <= (has_state_ ? 64 : 16) * node->shape.back().constant();
}

}  // namespace ingot::passes
