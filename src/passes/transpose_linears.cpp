// A linear layer between two transpositions, as one that mixes tokens, becomes the weight times each matrix
// of the batch. The transpositions then cancel, since Hopper's kernel reads its right operand in either
// order. The same products are summed, so it is exact.
#include <algorithm>

#include "passes/norm_folding.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

constexpr int kLongestPath = 12;  // between the layer and a transposition

bool transposes_matrices(const Value& x) {
  const auto* turned = x->as<op::Permute>();
  return turned != nullptr && turned->order == std::vector{0, 2, 1};
}

bool keeps_rows(const Value& x) { return x->is<op::Pointwise>() || x->is<op::Reshape>() || is_linear(*x); }

// The transposition of computed matrices that `x` comes from, if there is one.
Value transposition_before(const Value& x, int steps) {
  if (transposes_matrices(x)) return x->inputs[0]->is_leaf() ? nullptr : x;
  if (steps == 0 || !keeps_rows(x)) return nullptr;
  const auto varies = std::ranges::find_if(x->inputs, [](const Value& input) { return !input->is_constant; });
  return varies != x->inputs.end() ? transposition_before(*varies, steps - 1) : nullptr;
}

bool is_transposed_back(const Value& x, const Shape& matrices, const Users& users, int steps) {
  if (transposes_matrices(x)) return x->shape[0] == matrices[0] && x->shape[2] == matrices[1];
  if (steps == 0 || !keeps_rows(x) || !users.of(x).back()) return false;
  return is_transposed_back(users.of(x).back(), matrices, users, steps - 1);
}

}  // namespace

void transpose_linears(Graph& graph) {
  constexpr int64_t kFewestColumns = 64;  // of a tile
  if (!graph.counted.empty()) return;
  const Users users(graph);
  rewrite(graph, [&](const Value& old, const Value& node) {
    const Value turned = is_linear(*old) ? transposition_before(old->inputs[0], kLongestPath) : nullptr;
    if (!turned) return node;
    const Size &batch = turned->shape[0], &columns = turned->shape[1];
    if (old->shape[0] != batch * columns || columns.min() < kFewestColumns || !divisible(columns, 8) ||
        !is_transposed_back(old, turned->shape, users, kLongestPath))
      return node;
    const Value& weight = node->inputs[1];
    const Value product = matmul(broadcast(weight, {batch, weight->shape[0], weight->shape[1]}),
                                 reshaped(node->inputs[0], {batch, columns, weight->shape[1]}));
    return reshaped(permuted(stored_as(product, node->dtype), {0, 2, 1}), node->shape);
  });
}

}  // namespace ingot::passes
