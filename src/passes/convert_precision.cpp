// Stores activations, and the weights that are multiplied, in another float type. Inputs and outputs keep
// theirs, and so do the values that wide_values.cpp finds.

#include "base/format.h"
#include "ir/rules.h"
#include "passes/layer_patterns.h"
#include "passes/rewrite.h"
#include "passes/wide_values.h"

namespace ingot::passes {

using namespace ir;

namespace {

class Converter {
 public:
  Converter(const Graph& graph, const Precision& precision)
      : dtype_(precision.dtype),
        wide_(dtype_ == DType::F32 ? WideValues{} : find_wide_values(graph, precision)) {}

  // `node` is `old` over the replacements of its inputs.
  Value convert(const Value& old, Node node) {
    if (old->is_leaf() || old->is_constant) return old;
    if (old->is_view()) return apply_view(*old, node.inputs[0]);
    // Custom code is written for its types. State keeps its own, and so does what the model has in 8 bits.
    if (old->is<op::Custom>() || old->is<op::Overwrite>() || (is_narrow(old->dtype) && only_copies(*old))) {
      for (size_t i = 0; i < node.inputs.size(); ++i)
        node.inputs[i] = converted(node.inputs[i], old->inputs[i]->dtype);
    } else if (computed_as(node.dtype) == DType::F32 && !is_narrow(node.dtype)) {
      const bool is_exempt = wide_.exempt.contains(old), is_exact = wide_.exact.contains(old);
      const DType operands = is_exempt ? DType::F32 : is_exact ? old->dtype : dtype_;
      // Attention gives means of its values, and its fast kernels store them in the same type.
      const bool keeps = !is_exempt && wide_.results.contains(old) && !old->is<op::Attention>();
      node.dtype = keeps ? old->dtype : operands;
      if (node.dtype != old->dtype) note(node.dtype);
      for (size_t i = 0; i < factors_of(node) && !is_narrow(old->inputs[0]->dtype); ++i)
        node.inputs[i] = converted(node.inputs[i], operands);
      const bool gathers_weight = node.is<op::Gather>() && node.inputs[0]->is_constant;
      for (size_t i = 0; i < (only_copies(node) ? node.inputs.size() : gathers_weight ? 1 : 0); ++i)
        node.inputs[i] = converted(node.inputs[i], node.dtype);
    }
    return make_node(std::move(node));
  }

  Value converted(const Value& x, DType dtype) {
    if (x->dtype != dtype) note(dtype);
    return broadcast(cast(without_broadcast(x), dtype), x->shape);
  }

  std::set<std::string> narrowed;

 private:
  void note(DType stored) {
    const std::vector<std::string>& layers = LayerScope::current();
    if (!is_half(stored) || stored != dtype_) return;
    narrowed.insert(layers.begin(), layers.end());
    if (layers.empty()) narrowed.emplace();
  }

  DType dtype_;
  WideValues wide_;
};

}  // namespace

void check_kept_layers(const Graph& graph, std::string_view option,
                       const std::vector<std::string>& patterns) {
  for (const std::string& pattern : patterns) {
    if (has_layer(graph, pattern)) continue;
    fail(ErrorKind::Compile,
         "{} names '{}', but no layer of that name computes anything; use names from named_modules(), "
         "or those that `ingot inspect` shows",
         option, pattern);
  }
}

std::set<std::string> convert_precision(Graph& graph, const Precision& precision) {
  Converter converter(graph, precision);
  // Types change under the nodes as they are rebuilt, which rewrite() does not allow.
  std::unordered_map<Value, Value> replacements;
  for (const Value& old : topological_order(graph)) {
    const LayerScope scope(old->layers);
    Node node = *old;
    for (Value& input : node.inputs) input = replacements.at(input);
    replacements[old] = converter.convert(old, std::move(node));
  }
  map_roots(graph, [&](const Value& root) {
    const Value& result = replacements.at(root);
    const LayerScope scope(root->layers);
    return broadcast(cast(without_broadcast(result), root->dtype), result->shape);
  });
  return std::move(converter.narrowed);
}

}  // namespace ingot::passes
