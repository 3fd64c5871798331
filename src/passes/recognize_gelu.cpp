// x * 0.5 * (1 + erf(x / sqrt(2))), in any order, becomes the one function, which has a fast form for halves.
// The half and the one must be exact, and the root right to one rounding of the model's type.
//
// x * 0.5 * (1 + tanh(a x + b x^3)), however the polynomial is written, becomes x * sigmoid(2a x + 2b x^3),
// which takes half the instructions. Its coefficients must be literals, and not negative.
#include <array>
#include <cmath>
#include <numbers>

#include "ir/term.h"
#include "passes/formula.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

// A model holds its constants as its own type rounds them.
bool is_near(const Formula& x, double wanted, DType dtype) {
  const double rounding = std::ldexp(is_half(dtype) ? 1 : 2, -traits_of(dtype).digits);
  return x.number() && std::abs(*x.number() - wanted) <= wanted * rounding;
}

bool is_gate_of(const Formula& gate, const Formula& x, DType dtype) {
  for (const auto& [one, erf] : gate.commuted(Fn::Add)) {
    if (one.number() != 1 || !erf.is(Fn::Erf)) continue;
    const Formula scaled = erf[0];
    if (scaled.is(Fn::Div)) return scaled[0].equals(x) && is_near(scaled[1], std::numbers::sqrt2, dtype);
    for (const auto& [same, factor] : scaled.commuted(Fn::Mul)) {
      if (same.equals(x) && is_near(factor, 1 / std::numbers::sqrt2, dtype)) return true;
    }
  }
  return false;
}

using Cubic = std::array<double, 4>;  // by power

// The formula as a polynomial in x, if it is a sum of products of x and positive literals.
std::optional<Cubic> as_cubic(const Formula& y, const Formula& x, int depth = 6) {
  if (y.equals(x)) return Cubic{0, 1};
  if (y.number())
    return *y.number() > 0 && std::isfinite(*y.number()) ? std::optional(Cubic{*y.number()}) : std::nullopt;
  if (depth == 0 || !(y.is(Fn::Add) || y.is(Fn::Mul))) return std::nullopt;
  const std::optional<Cubic> a = as_cubic(y[0], x, depth - 1), b = as_cubic(y[1], x, depth - 1);
  if (!a || !b) return std::nullopt;
  Cubic result{};
  for (size_t i = 0; i < result.size(); ++i) {
    if (y.is(Fn::Add)) result[i] = (*a)[i] + (*b)[i];
    for (size_t j = 0; j < result.size() && y.is(Fn::Mul); ++j) {
      const double term = (*a)[i] * (*b)[j];
      if (term != 0 && i + j >= result.size()) return std::nullopt;
      if (term != 0) result[i + j] += term;
    }
  }
  return result;
}

// x * gate / 2 in a cheaper form, or null.
Value gated(const Formula& x, const Formula& gate, DType dtype) {
  const Value argument = x.value();
  if (!argument) return nullptr;
  if (is_gate_of(gate, x, dtype)) return apply(Fn::Gelu, {argument});
  for (const auto& [one, tanh] : gate.commuted(Fn::Add)) {
    const std::optional<Cubic> u =
        one.number() == 1 && tanh.is(Fn::Tanh) ? as_cubic(tanh[0], x) : std::nullopt;
    if (!u || (*u)[0] != 0 || (*u)[2] != 0 || (*u)[1] == 0 || (*u)[3] == 0) continue;
    const Term y = argument;
    return build(y * call(Fn::Sigmoid, {y * (y * y * (2 * (*u)[3]) + 2 * (*u)[1])}));
  }
  return nullptr;
}

// Null unless the node is GELU.
Value as_gelu(const Value& node) {
  for (const auto& [outer, inner] : Formula(node).commuted(Fn::Mul)) {
    for (const auto& [a, b] : inner.commuted(Fn::Mul)) {
      for (const auto& [x, half, gate] :
           {std::tie(outer, a, b), std::tie(a, outer, b), std::tie(a, b, outer)}) {
        if (Value gelu = half.number() == 0.5 ? gated(x, gate, node->dtype) : nullptr) return gelu;
      }
    }
  }
  return nullptr;
}

}  // namespace

void recognize_gelu(Graph& graph) {
  rewrite(graph, [](const Value& /*old*/, const Value& node) {
    const Value gelu = as_gelu(node);
    return gelu ? stored_as(gelu, node->dtype) : node;
  });
}

}  // namespace ingot::passes
