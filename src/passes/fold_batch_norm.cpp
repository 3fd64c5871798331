// (convolution(x, w) + bias) * scale + shift becomes convolution(x, w * scale) + (bias * scale + shift).
// The new filter and bias depend on weights alone, so they end up in the prepare plan.
//
// In fp16, w * scale may underflow or overflow. So there the scale stays in the epilogue and only the bias is
// folded. A scale without a shift always stays: those are layer scales, which are often tiny.
// It assumes a finite scale, and that nothing else reads the values in between.
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

struct Match {
  Value convolution, bias, scale, shift;
};

// The operand of `x` that nothing else uses and that `x` combines with a constant for each channel.
Value input_before(const Value& x, Fn fn, const Users& users, Value& constant) {
  for (const Value& input : x->inputs) {
    if (users.only(input) == x && (constant = channel_constant(x, fn, input))) return input;
  }
  return nullptr;
}

std::optional<Match> match(const Value& shifted, const Users& users) {
  Match found;
  const Value scaled = input_before(shifted, Fn::Add, users, found.shift);
  const Value biased = scaled ? input_before(scaled, Fn::Mul, users, found.scale) : nullptr;
  if (!biased) return std::nullopt;
  const Value raw = input_before(biased, Fn::Add, users, found.bias);
  found.convolution = raw ? raw : biased;
  if (!found.convolution->is<op::Convolution>() || !found.convolution->inputs[1]->is_constant)
    return std::nullopt;
  return found;
}

Value with_scaled_filter(Node convolution, const Value& scale) {
  Value& filter = convolution.inputs[1];
  filter = stored_as(apply(Fn::Mul, {filter, along(scale, 0, filter->rank())}), filter->dtype);
  return make_node(std::move(convolution));
}

}  // namespace

void fold_batch_norm(Graph& graph, const std::optional<Precision>& precision) {
  const Users users(graph);
  std::unordered_map<Value, Value> current;
  rewrite(graph, [&](const Value& old, const Value& node) {
    current[old] = node;
    const std::optional<Match> found = match(old, users);
    if (!found) return node;
    const Value& convolution = current.at(found->convolution);
    const bool is_fp16 =
        convolution->inputs[1]->dtype == DType::F16 || (precision && precision->dtype == DType::F16);
    const Value scaled = is_fp16 ? apply(Fn::Mul, {convolution, found->scale})
                                 : with_scaled_filter(*convolution, found->scale);
    Value shift = found->shift;
    if (found->bias) shift = apply(Fn::Add, {apply(Fn::Mul, {found->bias, found->scale}), shift});
    return stored_as(apply(Fn::Add, {scaled, shift}), node->dtype);
  });
}

}  // namespace ingot::passes
