// Matrix products.
#include "import/composites/composites.h"

namespace ingot::importer {
Shape leading(const Value& x, int kept) { return {x->shape.begin(), x->shape.end() - kept}; }

Value with_batch(const Value& matrices, const Shape& batch) {
  return broadcast_to(matrices, joined(batch, {size_of(matrices, -2), size_of(matrices, -1)}));
}

Value linear(const Value& x, const Value& weight, const Value& bias) {
  if (weight->rank() == 1) return squeeze(linear(x, unsqueeze(weight, 0), bias), {-1});
  if (weight->rank() != 2 || x->rank() == 0 || equal(x->shape.back(), weight->shape[1]).never()) {
    refuse("a weight of {} does not fit an input of {}; it must be [out, in]", weight->shape, x->shape);
  }
  const Shape batch = leading(x, 1), shape = joined(batch, {weight->shape[0]});
  const Value rows = ir::reshape(x, {product(batch), x->shape.back()});
  Value y = ir::matmul(rows, conform(weight, 1, x->shape.back()));
  if (bias) {
    const Value added = bias->rank() > 1 ? ir::reshape(broadcast_to(bias, shape), y->shape) : bias;
    y = build(Term(y) + broadcast_to(added, y->shape), y->dtype);
  }
  return ir::reshape(y, shape);
}

Value matrix_product(const Value& a, const Value& b) {
  if (a->rank() == 0 || b->rank() == 0 ||
      equal(a->shape.back(), size_of(b, b->rank() == 1 ? 0 : -2)).never()) {
    refuse("cannot multiply matrices of {} and {}", a->shape, b->shape);
  }
  if (b->rank() <= 2) return linear(a, transpose(b, 0, -1), nullptr);
  if (a->rank() == 1) return squeeze(matrix_product(unsqueeze(a, 0), b), {-2});
  const Shape batch = common_shape(leading(a, 2), leading(b, 2));
  const Value right = conform(b, b->rank() - 2, a->shape.back());
  return ir::matmul(with_batch(a, batch), transpose(with_batch(right, batch), -1, -2));
}

}  // namespace ingot::importer
