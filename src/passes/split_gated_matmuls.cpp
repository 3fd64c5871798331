// A linear layer whose result is cut in two for pointwise work, as in GEGLU, becomes a layer for each half.
// That work is then an epilogue, and on Hopper codegen computes both halves in one kernel.
// Each column keeps its own sum and bias, so it assumes nothing of the values.
#include <algorithm>

#include "passes/norm_folding.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

bool is_half_of_row(const Value& x, const Users& users) {
  const auto* cut = x ? x->as<op::Slice>() : nullptr;
  if (cut == nullptr || cut->axis + 1 != x->rank() || cut->step != 1) return false;
  const auto is_pointwise = [](const Value& user) { return user && user->is<op::Pointwise>(); };
  return x->shape.back() * 2 == x->inputs[0]->shape.back() &&
         (cut->start == 0 || cut->start == x->shape.back()) &&
         std::all_of(users.of(x).begin(), users.of(x).end(), is_pointwise);
}

// The matmul, with or without a bias, that only the halves of `whole` read.
Value linear_under(Value whole, const Users& users) {
  const std::vector<Value>& halves = users.of(whole);
  if (halves.size() != 2 || !is_half_of_row(halves[0], users) || !is_half_of_row(halves[1], users))
    return nullptr;
  const Size columns = whole->shape.back();
  if (whole->is<op::Reshape>() && users.only(whole->inputs[0])) whole = whole->inputs[0];
  const auto fits = [&](const Value& x) { return is_linear(*x) && x->shape[1] == columns; };
  const auto is_biased = [&](const Value& x) {
    return fits(x) && users.only(x) && channel_constant(whole, Fn::Add, x);
  };
  return fits(whole) || std::ranges::any_of(whole->inputs, is_biased) ? whole : nullptr;
}

// Those columns of a matmul, of its bias, or of their sum.
Value columns_of(const Value& x, const Size& start, const Size& count) {
  Node part = *x;
  part.shape[1] = count;
  if (x->is<op::MatMul>() && !x->is_constant) {
    part.inputs[1] = slice(x->inputs[1], 0, start, count);
  } else if (x->is<op::Pointwise>() && !x->inputs.empty()) {
    for (Value& input : part.inputs) input = columns_of(input, start, count);
  } else {
    return apply_view({.op = op::Slice{1, start}, .shape = part.shape}, x);
  }
  return make_node(std::move(part));
}

}  // namespace

void split_gated_matmuls(Graph& graph) {
  const Users users(graph);
  std::unordered_map<Value, Value> rewritten;
  rewrite(graph, [&](const Value& old, const Value& node) {
    rewritten[old] = node;
    const Value linear = is_half_of_row(old, users) ? linear_under(old->inputs[0], users) : nullptr;
    if (!linear) return node;
    return reshaped(columns_of(rewritten.at(linear), old->as<op::Slice>()->start, old->shape.back()),
                    old->shape);
  });
}

}  // namespace ingot::passes
