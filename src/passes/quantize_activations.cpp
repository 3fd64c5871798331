// Linear layers and convolutions multiply in 8 bits. Weights have a scale for each output channel. With
// calibration an activation has fixed scales, which the kernel that makes it applies. Without, each row gets
// its own at run time. narrow_sites.cpp picks the layers.
#include "ir/rules.h"
#include "ir/term.h"
#include "passes/joined_shortcut.h"
#include "passes/narrow_sites.h"
#include "passes/scaled_work.h"

namespace ingot::passes {

using namespace ir;

namespace {

// What each channel is multiplied by before it is rounded.
//
// fp8 is as exact at any size, so it takes one factor, and leaves room for twice the peak. In int8 a few
// large channels would leave the others no levels, so part of their excess moves into the weights, as in
// SmoothQuant. Ordinary channels share one factor: each one's own peak in a few batches is too low a limit
// for other inputs.
Value factors_for(const Site& site, DType type) {
  constexpr double kMovedShare = 0.65, kOrdinary = 1.5;  // the second in root mean squares of the peaks
  const Term peak = maximum(reduce(Reduction::Max, site.peaks, {0}), kLeastPeak);
  if (type == DType::F8) return build(largest_narrow(type) / 2 / peak);
  const Term shares = Term(site.peaks) / peak;
  const auto level_of = [&](const Term& each) {
    return kOrdinary * call(Fn::Sqrt, {reduce(Reduction::Mean, build(each * each), {0})});
  };
  // Large channels raise the mean themselves, so it is taken again with them cut down to it.
  const Term ordinary = level_of(minimum(shares, level_of(minimum(shares, level_of(shares)))));
  const Term counted = minimum(maximum(shares, maximum(ordinary, kLeastPeak)), 1.0);
  return build(largest_narrow(type) / peak * call(Fn::Pow, {counted, -kMovedShare}));
}

class Quantizer {
 public:
  Quantizer(const Graph& graph, const std::vector<Site>& sites, DType type) : type_(type), users_(graph) {
    for (const Site& site : sites) {
      sites_.emplace(site.tensor, &site);
      layers_.insert(site.layers.begin(), site.layers.end());
    }
  }

  void run(Graph& graph) {
    for (const Value& old : topological_order(graph)) {
      const LayerScope scope(old->layers);
      wide_[old] = rebuilt(old);
      if (const auto site = sites_.find(old); site != sites_.end())
        narrow_[old] = site->second->peaks ? with_fixed_scales(*site->second) : by_rows(wide_[old]);
    }
    map_roots(graph, [&](const Value& root) { return wide_.at(root); });
  }

 private:
  struct Narrow {
    Value elements, scales;  // whose product is the tensor
  };

  // The step pass fuse_quantizers knows this form.
  Narrow by_rows(const Value& x) const {
    const Value peaks = stored_as(reduce(Reduction::Max, apply(Fn::Abs, {x}), {1}), DType::F32);
    const Value scales = build(maximum(peaks, kLeastPeak) / largest_narrow(type_));
    return {stored_as(build(wide(x) * (1.0 / Term(scales))), type_), scales};
  }

  Narrow with_fixed_scales(const Site& site) const {
    const Value factors = factors_for(site, type_);
    return {rounded(site, site.tensor, broadcast(factors, site.tensor->shape)), build(1.0 / Term(factors))};
  }

  // `old` is the site's tensor, or one on the way to what computes it.
  Value rounded(const Site& site, const Value& old, const Value& factors) const {
    if (only_reorders(old)) {
      const auto* order = old->as<op::Permute>();
      const Value& under = old->inputs[0];
      return apply_view(*old, rounded(site, under,
                                      order != nullptr ? permuted(factors, inverse(order->order))
                                                       : reshaped(factors, under->shape)));
    }
    const LayerScope scope(old->layers);
    if (const auto* joined = old->as<op::Concat>(); joined != nullptr && site.is_only_copy) {
      std::vector<Value> parts;
      Size start = 0;
      for (const Value& part : old->inputs) {
        const Node cut{.op = op::Slice{joined->axis, start}, .shape = part->shape};
        parts.push_back(rounded(site, part, apply_view(cut, factors)));
        start = start + part->shape[joined->axis];
      }
      return concat(parts, joined->axis);
    }
    const Value& x = wide_.at(old);
    return site.is_only_copy ? ScaledWork(x).stored_times(factors, type_)
                             : stored_as(build(wide(x) * factors), type_);
  }

  Value rebuilt(const Value& old) const {
    if (!layers_.contains(old))
      return with_operands(old, transformed(old->operands(), [&](const Value& x) { return wide_.at(x); }));
    std::optional<JoinedShortcut> joined = joined_shortcut(old, users_);
    if (joined && !layers_.contains(joined->shortcut)) joined.reset();
    const Value& layer = joined ? joined->layer : old;
    std::vector<Factored> operands{joined ? joint_product(*joined) : product_of(*old)};
    for (const Value& x : layer->epilogue.operands) {
      const bool is_narrow = sites_.contains(x) && sites_.at(x)->peaks && sites_.at(x)->is_only_copy;
      operands.push_back(is_narrow ? Factored{narrow_.at(x).elements, {narrow_.at(x).scales}}
                                   : Factored{wide_.contains(x) ? wide_.at(x) : x});
    }
    return ScaledWork(layer, operands).stored();
  }

  // Scales that differ along k cannot leave the sum, so they go into the weights.
  Factored product_of(const Node& layer) const {
    const auto& [elements, scales] = narrow_.at(layer.inputs[0]);
    const bool is_smoothed = sites_.at(layer.inputs[0])->peaks && scales->shape[0] != 1;
    const Value& given = layer.inputs[1];
    Factored result = multiplied(layer, elements, is_smoothed ? build(wide(given) * scales) : given);
    if (!is_smoothed) result.factors.insert(result.factors.begin(), scales);
    return result;
  }

  Factored joint_product(const JoinedShortcut& joined) const {
    std::vector<Value> inputs, weights;
    for (const Value& part : {joined.layer, joined.shortcut}) {
      auto [elements, scales] = narrow_.at(part->inputs[0]);
      for (const int i : {0, 1})
        elements =
            slice(elements, 1 + i, 0, part->shape[1 + i], part->as<op::Convolution>()->window.stride.at(i));
      weights.push_back(build(wide(part->inputs[1]) * scales * joined.factors.at(inputs.size())));
      inputs.push_back(elements);
    }
    return multiplied(*joined.layer, concat(inputs, 3), concat(weights, 3));
  }

  // The layer's product of other operands. It rounds the weights, unless they are given in its type.
  Factored multiplied(Node layer, const Value& elements, const Value& weights) const {
    const Size& filters = weights->shape[0];
    Value rows = given_weights(weights);
    const Size depth = floor_div(product(weights->shape), filters);
    if (!rows || rows->inputs[0]->dtype != type_ || rows->as<op::Dequantize>()->group != depth) {
      // Packed rows come in multiples of 32, and a convolution's need only be one of 16.
      const Value matrix = reshape(weights, {filters, depth});
      rows = rounded_weights(divisible(depth, 32) ? matrix : pad(matrix, {0, 0}, {0, 16}), type_);
    }
    layer.inputs = {elements, reshape(slice(rows->inputs[0], 1, 0, depth), weights->shape)};
    return {without_epilogue(std::move(layer)), {scales_of(*rows)}};
  }

  DType type_;
  Users users_;  // it and the rest go by the nodes of the old graph
  std::unordered_set<Value> layers_;
  std::unordered_map<Value, const Site*> sites_;
  std::unordered_map<Value, Value> wide_;
  std::unordered_map<Value, Narrow> narrow_;
};

}  // namespace

void quantize_activations(Graph& graph, const Quantization& quantization) {
  std::vector<Site> sites = find_sites(graph, quantization);
  if (quantization.measure && !sites.empty()) calibrate(graph, sites, quantization);
  Quantizer(graph, sites, quantization.activations.value()).run(graph);
}

}  // namespace ingot::passes
