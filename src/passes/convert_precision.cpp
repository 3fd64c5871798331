// Stores activations, and the weights that are multiplied or gathered, in another float type. Inputs and
// outputs keep theirs. Arithmetic is fp32 either way, so only a value that is stored can overflow: those that
// might, masks and sums of squares above all, keep their type. So do angles, which need all their digits.
#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "base/format.h"
#include "passes/passes.h"
#include "passes/rewrite.h"
#include "passes/views.h"

namespace ingot::passes {

using namespace ir;

namespace {

bool is_convertible(DType dtype) { return is_half(dtype) || dtype == DType::F32; }
bool multiplies(const Node& node) {
  return node.is<op::MatMul>() || node.is<op::Convolution>() || node.is<op::Attention>();
}
bool copies(const Node& node) { return node.is_view() || node.is<op::Concat>() || node.is<op::Pad>(); }
bool is_elementwise(const Node& node) { return copies(node) || node.is<op::Pointwise>(); }

template <class Predicate>
bool any_step(const Node& node, Predicate predicate) {
  const auto* pointwise = node.as<op::Pointwise>();
  return pointwise != nullptr &&
         std::any_of(pointwise->expr.steps.begin(), pointwise->expr.steps.end(), predicate);
}

bool has_large_constant(const Node& node) {
  // Well under fp16's limit, as older models mask with -10000 and then add more.
  const auto is_large = [](double value) { return std::isfinite(value) && std::abs(value) >= 1e4; };
  if (const auto* pad = node.as<op::Pad>()) return is_large(pad->value);
  return any_step(node, [&](const Step& step) {
    if (step.fn != Fn::Scalar || !is_float(step.dtype)) return false;
    const auto* size = std::get_if<Size>(&step.scalar);
    return size != nullptr
               ? is_large(static_cast<double>(size->max())) || is_large(static_cast<double>(size->min()))
               : is_large(std::get<double>(step.scalar));
  });
}

// Such as the 1e-9 that keeps a divisor from zero. Batch norm's epsilon, among the weights, does not count.
bool has_tiny_constant(const Node& node) {
  constexpr double kLeastNormalF16 = 0x1p-14;
  return !node.is_constant && any_step(node, [](const Step& step) {
    const auto* value = std::get_if<double>(&step.scalar);
    return step.fn == Fn::Scalar && value != nullptr && *value != 0 && std::abs(*value) < kLeastNormalF16;
  });
}

// Whether it depends on an argument's last digits, however large that is: the sine of 1000.3, or its floor.
bool needs_all_digits(const Node& node) {
  return any_step(node, [](const Step& step) {
    const bool rounds = (step.fn >= Fn::Floor && step.fn <= Fn::Trunc) ||
                        (step.fn >= Fn::Fmod && step.fn <= Fn::Remainder) ||
                        (step.fn == Fn::Cast && !is_float(step.dtype) && step.dtype != DType::Bool);
    return rounds || step.fn == Fn::Sin || step.fn == Fn::Cos;
  });
}

// Rotary embeddings multiply positions by frequencies in a matmul of depth 1.
bool is_cheap_to_keep(const Node& node) {
  return is_elementwise(node) || node.is<op::Gather>() ||
         (node.is<op::MatMul>() && node.inputs[0]->shape.back() == 1);
}

bool is_within(const Node& node, const std::string& module) {
  return std::any_of(node.layers.begin(), node.layers.end(), [&](const std::string& layer) {
    return layer == module || layer.starts_with(module + ".") || layer.starts_with(module + "/");
  });
}

bool is_exempt(const Node& node, const Precision& precision) {
  const std::vector<std::string>& modules = precision.keep_fp32;
  return !node.is_leaf() && std::any_of(modules.begin(), modules.end(),
                                        [&](const std::string& module) { return is_within(node, module); });
}

bool sums(const Node& node) {
  const auto* pool = node.as<op::Pool>();
  const auto* scatter = node.as<op::Scatter>();
  if (scatter != nullptr) return scatter->kind == Merge::Sum || scatter->kind == Merge::Product;
  return node.is<op::Reduce>() || node.is<op::Scan>() || (pool != nullptr && pool->kind == Reduction::Sum);
}

// Whether it tells masked elements from others, and may see nothing but masked ones.
bool reads_masks(const Node& node) {
  if (const auto* norm = node.as<op::Normalize>()) return norm->kind >= op::Normalize::Kind::Softmax;
  const auto* reduce = node.as<op::Reduce>();
  return reduce != nullptr && reduce->kind >= Reduction::Min;
}

// Masks, coordinates and what is put in order.
bool needs_exact_input(const Node& node, size_t input) {
  if (node.is<op::Attention>()) return input >= 3;
  if (node.is<op::Blend>()) return input == 1;
  return input == 0 && (node.is<op::Sort>() || node.is<op::Suppress>() || node.is<op::RoiAlign>());
}

// The products that are summed, and the powers with all that lies between them and a sum.
std::unordered_set<Value> large_summands(const std::vector<Value>& order) {
  std::unordered_set<Value> powers, summands;
  const auto is_power = [](const Step& step) {
    return step.fn == Fn::Pow || step.fn == Fn::Exp ||
           (step.fn == Fn::Mul && step.arguments[0] == step.arguments[1]);
  };
  for (const Value& node : order) {
    const bool inherits =
        is_elementwise(*node) && std::any_of(node->inputs.begin(), node->inputs.end(),
                                             [&](const Value& x) { return powers.contains(x); });
    if (!node->is_constant && (inherits || any_step(*node, is_power))) powers.insert(node);
  }
  for (auto at = order.rbegin(); at != order.rend(); ++at) {
    const Node& node = **at;
    if (!sums(node) && !node.is<op::Blend>() && !summands.contains(*at)) continue;
    for (const Value& input : node.inputs) {
      if (powers.contains(input)) summands.insert(input);
    }
    if (!sums(node)) continue;
    Value summand = node.inputs[0];
    while (summand->is_view()) summand = summand->inputs[0];
    if (any_step(*summand, [](const Step& step) { return step.fn == Fn::Mul; })) summands.insert(summand);
  }
  return summands;
}

std::unordered_set<Value> values_to_keep(const Graph& graph, const Precision& precision) {
  const std::vector<Value> order = topological_order(graph);
  std::unordered_set<Value> kept;
  // Backwards from where masks and angles are used, since they may come from a weight or an input.
  for (auto at = order.rbegin(); at != order.rend(); ++at) {
    const Node& node = **at;
    const bool all = kept.contains(*at) || needs_all_digits(node) || reads_masks(node);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if ((all || needs_exact_input(node, i)) && is_cheap_to_keep(*node.inputs[i]))
        kept.insert(node.inputs[i]);
    }
  }
  // Forwards from extreme constants, sums and exempt layers, and from integers, which halves count only to
  // 256 or 2048.
  std::unordered_set<Value> large, summands = large_summands(order);
  for (const Value& node : order) {
    const auto is_large = [&](const Value& x) {
      return large.contains(x) || x->dtype == DType::I64 || x->dtype == DType::I32;
    };
    const bool selects = node->is<op::Gather>() || node->is<op::Pool>() || node->is<op::Blend>();
    const bool passes_on = is_elementwise(*node) || node->is<op::Scatter>();
    const auto end = node->is<op::Scatter>() ? node->inputs.begin() + 2 : node->inputs.end();
    // Adaptive pooling is a blend.
    const bool inherits = selects ? large.contains(node->inputs[0]) || summands.contains(node->inputs[0])
                                  : passes_on && std::any_of(node->inputs.begin(), end, is_large);
    if (is_float(node->dtype) && (sums(*node) || inherits || has_large_constant(*node) ||
                                  has_tiny_constant(*node) || is_exempt(*node, precision)))
      large.insert(node);
  }
  kept.merge(summands);
  kept.merge(large);
  return kept;
}

Value converted(const Value& x, DType dtype) {
  return broadcast(cast(without_broadcast(x), dtype), x->shape);
}

}  // namespace

void check_kept_layers(const Graph& graph, const Precision& precision) {
  const std::vector<Value> order = topological_order(graph);
  for (const std::string& module : precision.keep_fp32) {
    if (std::any_of(order.begin(), order.end(), [&](const Value& node) { return is_within(*node, module); }))
      continue;
    fail(ErrorKind::Compile,
         "keep_fp32 names '{}', but no layer of that name computes anything; use names from named_modules(), "
         "or those that `ingot inspect` shows",
         module);
  }
}

void convert_precision(Graph& graph, const Precision& precision) {
  const std::unordered_set<Value> kept = values_to_keep(graph, precision);
  // Types change under the nodes as they are rebuilt, which rewrite() does not allow.
  std::unordered_map<Value, Value> replacements;
  for (const Value& old : topological_order(graph)) {
    const LayerScope scope(old->layers);
    Node node = *old;
    for (Value& input : node.inputs) input = replacements.at(input);
    if (old->is_leaf() || old->is_constant) {
      replacements[old] = old;
      continue;
    }
    if (old->is_view()) {
      replacements[old] = apply_view(*old, node.inputs[0]);
      continue;
    }
    if (old->is<op::Custom>()) {  // its code is written for its types
      for (size_t i = 0; i < node.inputs.size(); ++i)
        node.inputs[i] = converted(node.inputs[i], old->inputs[i]->dtype);
    } else if (is_convertible(node.dtype)) {
      if (!kept.contains(old) || precision.dtype == DType::F32) node.dtype = precision.dtype;
      if (is_exempt(node, precision)) node.dtype = DType::F32;
      size_t alike = 0;  // the inputs that must have the node's type
      if (multiplies(node)) alike = node.is<op::Attention>() ? 3 : 2;
      if (copies(node)) alike = node.inputs.size();
      if (node.is<op::Gather>() && node.inputs[0]->is_constant) alike = 1;
      for (size_t i = 0; i < alike; ++i) node.inputs[i] = converted(node.inputs[i], node.dtype);
    }
    replacements[old] = make_node(std::move(node));
  }
  map_roots(graph, [&](const Value& root) {
    const LayerScope scope(root->layers);
    return converted(replacements.at(root), root->dtype);
  });
}

}  // namespace ingot::passes
