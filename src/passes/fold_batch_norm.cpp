// (convolution(x, w) + bias) * scale + shift becomes convolution(x, w * scale) + (bias * scale + shift).
// The new filter and bias depend on weights alone, so they end up in the prepare plan.
//
// A scale without a shift stays in the epilogue. Those are layer scales, often so small that a filter of
// halves would underflow.
#include "passes/passes.h"
#include "passes/rewrite.h"
#include "passes/views.h"

namespace ingot::passes {

using namespace ir;

namespace {

struct Match {
  Value convolution, bias, scale, shift;
};

// The operand of `x` that nothing else uses and that `x` combines with a constant for each channel.
Value step_back(const Value& x, Fn fn, const Users& users, Value& constant) {
  for (const Value& input : x->inputs) {
    if (users.only(input) == x && (constant = channel_constant(x, fn, input))) return input;
  }
  return nullptr;
}

std::optional<Match> match(const Value& shifted, const Users& users) {
  Match found;
  const Value scaled = step_back(shifted, Fn::Add, users, found.shift);
  const Value biased = scaled ? step_back(scaled, Fn::Mul, users, found.scale) : nullptr;
  if (!biased) return std::nullopt;
  const Value raw = step_back(biased, Fn::Add, users, found.bias);
  found.convolution = raw ? raw : biased;
  if (!found.convolution->is<op::Convolution>() || !found.convolution->inputs[1]->is_constant)
    return std::nullopt;
  return found;
}

}  // namespace

void fold_batch_norm(Graph& graph) {
  const Users users(graph);
  std::unordered_map<Value, Value> current;
  rewrite(graph, [&](const Value& old, const Value& node) {
    current[old] = node;
    const std::optional<Match> found = match(old, users);
    if (!found) return node;
    Node folded = *current.at(found->convolution);
    const Value& filter = folded.inputs[1];
    const Value scale = reshaped(found->scale, {filter->shape[0], 1, 1, 1});
    folded.inputs[1] = stored_as(apply(Fn::Mul, {filter, scale}), filter->dtype);
    Value shift = found->shift;
    if (found->bias) shift = apply(Fn::Add, {apply(Fn::Mul, {found->bias, found->scale}), shift});
    return stored_as(apply(Fn::Add, {make_node(std::move(folded)), shift}), node->dtype);
  });
}

}  // namespace ingot::passes
