#include "passes/narrow_sites.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/format.h"
#include "ir/rules.h"
#include "ir/term.h"
#include "passes/joined_shortcut.h"

namespace ingot::passes {

using namespace ir;

namespace {

using ValueSet = std::unordered_set<Value>;

bool is_convolution(const Value& x) { return x && x->is<op::Convolution>(); }

// Whether the kernels that make it could round it, and nothing else reads what lies on the way to them.
bool can_store_narrow(const Value& x, const Users& users) {
  if (!only_reorders(x) && !x->is<op::Concat>())
    return x->is<op::Pointwise>() || x->is<op::Attention>() || takes_epilogue(x->op);
  return std::ranges::all_of(
      x->inputs, [&](const Value& part) { return users.only(part) == x && can_store_narrow(part, users); });
}

// In a network of convolutions the residuals are narrow too: they are half of its traffic.
bool stores_only_narrow(const Site& site, const ValueSet& layers, const Users& users) {
  if (!can_store_narrow(site.tensor, users)) return false;
  return std::ranges::all_of(users.of(site.tensor), [&](const Value& user) {
    return layers.contains(user) &&
           (!contains(user->epilogue.operands, site.tensor) ||
            (is_convolution(user) && std::ranges::all_of(site.layers, is_convolution)));
  });
}

// A pass over memory pays only if many products are made of each element. A norm needs none.
bool gains(const Site& site, bool is_calibrated) {
  constexpr int64_t kLeastProducts = 768;
  int64_t products = 0;
  for (const Value& layer : site.layers) {
    const Shape& weights = layer->inputs[1]->shape;
    products += product(weights).constant() / weights.back().constant();
  }
  const auto* norm = site.source->as<op::Normalize>();
  return products >= kLeastProducts || (is_calibrated && site.is_only_copy) ||
         (norm != nullptr && norm->axes == std::vector{site.source->rank() - 1});
}

std::vector<Site> sites_of(const std::vector<Value>& layers, const Users& users) {
  std::vector<Site> sites;
  std::unordered_map<Value, size_t> places;
  for (const Value& layer : layers) {
    Value source = layer->inputs[0];
    while (only_reorders(source)) source = Value(source->inputs[0]);
    const auto [place, is_new] = places.emplace(layer->inputs[0], sites.size());
    if (is_new) sites.push_back({layer->inputs[0], source});
    sites[place->second].layers.push_back(layer);
  }
  const ValueSet all(layers.begin(), layers.end());
  for (Site& site : sites) site.is_only_copy = stores_only_narrow(site, all, users);
  return sites;
}

// A projected shortcut that is stored, though no layer multiplies it.
void add_shortcuts(std::vector<Site>& sites, const Users& users) {
  ValueSet layers;
  for (const Site& site : sites) layers.insert(site.layers.begin(), site.layers.end());
  for (const Site& site : std::vector(sites)) {
    if (!site.is_only_copy || !is_convolution(site.source) || !layers.contains(site.source)) continue;
    const std::optional<JoinedShortcut> joined = joined_shortcut(site.source, users);
    if (joined && layers.contains(joined->shortcut)) continue;
    for (const Value& x : site.source->epilogue.operands) {
      if (is_convolution(x) && x != site.source->inputs[0] && users.only(x) == site.source)
        sites.push_back({x, x, {}, true});
    }
  }
}

void require_calibration(const std::vector<Value>& left_out, const std::vector<Value>& linear) {
  const auto work = [](const std::vector<Value>& layers) {
    double sum = 0;
    for (const Value& layer : layers) {
      const int64_t rows = product(layer->shape).max() / layer->shape.back().constant();
      sum += static_cast<double>(rows) * static_cast<double>(product(layer->inputs[1]->shape).constant());
    }
    return sum;
  };
  if (work(left_out) <= work(linear)) return;
  const LayerScope scope(left_out[0]->layers);
  refuse(
      "most of the model's work is convolution, which has no rows to scale at run time; pass a few batches "
      "of real inputs as `calibration`");
}

std::string name_for(const Site& site, const Graph& graph) {
  const Node& named = site.layers.empty() ? *site.source : *site.layers[0];
  const std::string stem =
      formatted("calibration.{}{}", named.layers.empty() ? name_of(named.op) : named.layers[0],
                site.layers.empty() ? ".output" : "");
  std::string name = stem;
  const auto is_taken = [&](const Weight& weight) { return contains(weight.names, name); };
  for (int i = 1; std::ranges::any_of(graph.weights, is_taken); ++i) name = formatted("{}.{}", stem, i);
  return name;
}

}  // namespace

std::vector<Site> find_sites(const Graph& graph, const Quantization& quantization) {
  const NarrowLayers narrow(graph, quantization);
  const Users users(graph);
  const bool is_calibrated = quantization.measure != nullptr;
  std::vector<Value> layers, left_out;
  for (const Value& node : topological_order(graph)) {
    if (narrow.has(node) && is_half(node->inputs[0]->dtype) && !node->inputs[0]->is_constant &&
        !narrow.is_first(node) && !narrow.is_last(node) && !narrow.has_few_rows(node))
      (is_calibrated || !is_convolution(node) ? layers : left_out).push_back(node);
  }
  require_calibration(left_out, layers);
  // A layer that stays wide needs its residual wide, which may cost another layer its gain.
  for (;;) {
    std::vector<Site> sites = sites_of(layers, users);
    const size_t before = layers.size();
    for (const Site& site : sites) {
      if (!gains(site, is_calibrated))
        std::erase_if(layers, [&](const Value& x) { return contains(site.layers, x); });
    }
    if (layers.size() < before) continue;
    add_shortcuts(sites, users);
    return sites;
  }
}

void calibrate(Graph& graph, std::vector<Site>& sites, const Quantization& quantization) {
  if (!graph.counted.empty())
    fail(ErrorKind::Compile, "calibration cannot be combined with remove_padding; leave one of them out");
  const auto peaks_in_run = [](const Site& site) {
    const LayerScope scope(site.source->layers);
    std::vector<int> rows = all_axes(site.tensor);
    rows.pop_back();
    const Value peaks = reduce(Reduction::Max, apply(Fn::Abs, {site.tensor}), rows);
    return reshape(stored_as(peaks, DType::F32), {site.tensor->shape.back()});
  };
  Graph observer = graph;
  observer.outputs = {{"peaks", concat(transformed(sites, peaks_in_run), 0)}};
  const std::vector<float> found = quantization.measure(observer);
  if (std::ssize(found) != observer.outputs[0].value->shape[0].constant())
    fail(ErrorKind::Compile, "calibration is empty; give it at least one batch of real inputs");
  const float* next = found.data();
  for (Site& site : sites) {
    const LayerScope scope((site.layers.empty() ? site.source : site.layers[0])->layers);
    const int64_t channels = site.tensor->shape.back().constant();
    if (!std::all_of(next, next + channels, [](float x) { return std::isfinite(x); }))
      refuse(
          "calibration gave it values that are not finite; check the batches, or use a model in bf16 or "
          "fp32");
    const HostTensor peaks = HostTensor::allocate(DType::F32, {channels});
    std::memcpy(peaks.data.get(), std::exchange(next, next + channels), peaks.bytes());
    graph.weights.push_back({{name_for(site, graph)}, DType::F32, {channels}, false, peaks});
    site.peaks = weight(graph.weights.back());
  }
}

}  // namespace ingot::passes
