#include <numbers>

#include "import/composites/composites.h"

namespace ingot::importer {

Term sigmoid(const Term& x) { return call(Fn::Sigmoid, {x}); }
Term silu(const Term& x) { return x * sigmoid(x); }

Term gelu_tanh(const Term& x) {
  constexpr double kScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return x * 0.5 * (call(Fn::Tanh, {(x + x * x * x * 0.044715) * kScale}) + 1);
}

Term hard_sigmoid(const Term& x, double slope, double offset) {
  return minimum(maximum(x * slope + offset, 0), 1);
}
Term leaky_relu(const Term& x, const Term& slope) { return where(is_less(0, x), x, x * slope); }

Term elu(const Term& x, double alpha, double scale, double input_scale) {
  return where(is_less(0, x), x * scale, call(Fn::Expm1, {x * input_scale}) * (alpha * scale));
}

Term softplus(const Term& x, double beta, double threshold) {
  const Term scaled = x * beta;
  return where(is_less(threshold, scaled), x, call(Fn::Log1p, {call(Fn::Exp, {scaled})}) / beta);
}

Term sign(const Term& x) {
  if (x.dtype() == DType::Bool) return x;
  return as_type(is_less(0, x), x.dtype()) - as_type(is_less(x, 0), x.dtype());
}

Term shifted(const Term& x, const Term& bits, bool left) {
  const DType dtype = (x + bits).dtype();
  if (!is_integer(dtype)) refuse("a shift needs integers, not {}", dtype);
  const Term wide = as_type(as_type(x, dtype), DType::I64), count = as_type(bits, DType::I64);
  const Term stays = call(Fn::And, {is_at_most(0, count), is_less(count, left ? bits_of(dtype) : 63)});
  const Term factor = call(Fn::Pow, {2, count});
  return as_type(left ? where(stays, wide * factor, 0)
                      : where(stays, call(Fn::FloorDiv, {wide, factor}), where(is_less(wide, 0), -1, 0)),
                 dtype);
}

// A general power is many times slower than these.
Term power(const Term& x, double exponent) {
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (exponent == 0.5) return call(Fn::Sqrt, {x});
  if (exponent == -0.5) return call(Fn::Rsqrt, {x});
  if (exponent == -1 || exponent == -2) return 1 / power(x, -exponent);
  return call(Fn::Pow, {x, exponent});
}

}  // namespace ingot::importer
