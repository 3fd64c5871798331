// x * 0.5 * (1 + erf(x / sqrt(2))), in any order, becomes the one function, which has a fast form for halves.
// The half and the one must be exact, and the root right to one rounding of the model's type.
#include <cmath>
#include <numbers>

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

// Null unless the node is GELU.
Value argument_of(const Value& node) {
  const auto fits = [&](const Formula& x, const Formula& half, const Formula& gate) {
    return half.number() == 0.5 && is_gate_of(gate, x, node->dtype);
  };
  for (const auto& [outer, inner] : Formula(node).commuted(Fn::Mul)) {
    for (const auto& [a, b] : inner.commuted(Fn::Mul)) {
      if (fits(outer, a, b)) return outer.value();
      if (fits(a, outer, b) || fits(a, b, outer)) return a.value();
    }
  }
  return nullptr;
}

}  // namespace

void recognize_gelu(Graph& graph) {
  rewrite(graph, [](const Value& /*old*/, const Value& node) {
    const Value x = argument_of(node);
    return x ? stored_as(apply(Fn::Gelu, {x}), node->dtype) : node;
  });
}

}  // namespace ingot::passes
