// A product of a few terms that would leave a tile all but empty becomes pointwise work, which reads its
// operands in any layout. That serves an outer product, a batch of tiny matrices, and a linear layer across a
// few heads or channels that are not the innermost axis. The same products are summed in fp32, so only their
// order changes.
#include "ir/rules.h"
#include "passes/norm_folding.h"
#include "passes/rewrite.h"
#include "passes/weight_units.h"

namespace ingot::passes {

using namespace ir;

namespace {

constexpr int64_t kMostTerms = 9;

// `term(i)` gives the two factors of one, which broadcast to the result.
Value sum_of_products(int64_t terms, DType dtype, const std::function<std::array<Value, 2>(int64_t)>& term) {
  Expr expr;
  std::vector<Value> operands;
  const auto read = [&](const Value& x) {
    operands.push_back(x);
    return expr.operand(static_cast<int>(operands.size()) - 1, x->dtype);
  };
  for (int i = 0, sum = 0; i < terms; ++i) {
    const auto [a, b] = term(i);
    const int product = expr.apply(Fn::Mul, DType::F32, {read(a), read(b)});
    sum = i == 0 ? product : expr.apply(Fn::Add, DType::F32, {sum, product});
  }
  return stored_as(pointwise(std::move(expr), std::move(operands)), dtype);
}

Value one_along(const Value& x, int axis, int64_t place) {
  Shape shape = x->shape;
  shape[axis] = 1;
  return apply_view({.op = op::Slice{axis, place}, .shape = shape}, x);
}

// In the order of the tensor under the input's permutation.
Value across_outer_axis(const Value& node, int64_t terms) {
  const Value& input = node->inputs[0];
  const Value& turned = input->is<op::Reshape>() ? input->inputs[0] : input;
  const auto* permutation = turned->as<op::Permute>();
  if (permutation == nullptr || permutation->order.back() == turned->rank() - 1 ||
      turned->shape.back() != terms || node->shape.back().max() > kMostTerms || turned->inputs[0]->is_leaf())
    return node;
  const Value &source = turned->inputs[0], weight = matrix_of(*node);
  const int axis = permutation->order.back();
  const Value result = sum_of_products(terms, node->dtype, [&](int64_t i) {
    return std::array{one_along(source, axis, i),
                      along(reshaped(one_along(weight, 1, i), {weight->shape[0]}), axis, source->rank())};
  });
  return reshaped(permuted(result, permutation->order), node->shape);
}

Value of_tiny_matrices(const Value& node, int64_t terms) {
  constexpr int64_t kMostResults = 512, kFewestMatrices = 512;
  const int last = node->rank() - 1;
  if (terms > 1 && ((node->shape[last] * node->shape[last - 1]).max() > kMostResults ||
                    product({node->shape.begin(), node->shape.end() - 2}).max() < kFewestMatrices))
    return node;
  return sum_of_products(terms, node->dtype, [&](int64_t i) {
    return std::array{one_along(node->inputs[0], last, i),
                      move_axis(one_along(node->inputs[1], last, i), last, last - 1)};
  });
}

}  // namespace

void expand_short_products(Graph& graph) {
  if (!graph.counted.empty()) return;
  rewrite(graph, [](const Value& /*old*/, const Value& node) {
    const bool is_layer = is_linear(*node) || is_linear_convolution(*node);
    if (!is_layer && (!node->is<op::MatMul>() || node->is_constant)) return node;
    const Size& terms = node->inputs[0]->shape.back();
    if (!terms.is_constant() || terms == 0 || terms.max() > kMostTerms ||
        computed_as(node->inputs[0]->dtype) != DType::F32)
      return node;
    const bool is_outer = terms == 1 && node->is<op::MatMul>();
    return is_layer && !is_outer ? across_outer_axis(node, terms.constant())
                                 : of_tiny_matrices(node, terms.constant());
  });
}

}  // namespace ingot::passes
