// Norms that are written out become the primitive, which reads its input once:
//
//   u / sqrt(mean(u*u) + epsilon)   is RMS norm of u, also as a product with rsqrt or a reciprocal,
//   the same for u = x - mean(x)    is layer norm of x.
//
// The means must be over the same axes, and epsilon a literal. Statistics are then fp32, so squares that
// would overflow a half no longer do.
#include "ir/rules.h"
#include "passes/formula.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

std::optional<Formula> repeated(const Formula& x) {
  const Value node = x.value();
  return node && node->is<op::Broadcast>() ? std::optional(Formula(node->inputs[0])) : std::nullopt;
}

Value as_mean(const Formula& x) {
  const Value node = x.value();
  const auto* reduce = node ? node->as<op::Reduce>() : nullptr;
  return reduce != nullptr && reduce->kind == Reduction::Mean ? node : nullptr;
}

// The v for which the formula is sqrt(v), or with `inverted`, 1/sqrt(v).
std::optional<Formula> under_root(const Formula& x, bool inverted) {
  if (inverted && x.is(Fn::Div) && x[0].number() == 1) return under_root(x[1], false);
  return x.is(inverted ? Fn::Rsqrt : Fn::Sqrt) ? std::optional(x[0]) : std::nullopt;
}

Value normalized(const Formula& u, const Value& mean_square, double epsilon) {
  const Formula square(mean_square->inputs[0]);
  if (!square.is(Fn::Mul) || !square[0].equals(u) || !square[1].equals(u)) return nullptr;
  const std::vector<int>& axes = mean_square->as<op::Reduce>()->axes;
  const std::optional<Formula> subtracted = u.is(Fn::Sub) ? repeated(u[1]) : std::nullopt;
  const Value mean = subtracted ? as_mean(*subtracted) : nullptr;
  const bool is_centred = mean && mean->op == mean_square->op && Formula(mean->inputs[0]).equals(u[0]);
  const Value x = (is_centred ? u[0] : u).value();
  if (!x || x->shape != mean_square->inputs[0]->shape) return nullptr;
  return normalize(is_centred ? op::Normalize::Kind::Standard : op::Normalize::Kind::Rms, x, axes, epsilon);
}

// u divided by `factor`, or with `inverted` multiplied by it, as a norm. Null if it is none.
Value as_norm(const Formula& u, const Formula& factor, bool inverted) {
  const std::optional<Formula> statistic = repeated(factor);
  const std::optional<Formula> sum = statistic ? under_root(*statistic, inverted) : std::nullopt;
  if (!sum) return nullptr;
  for (const auto& [mean, epsilon] : sum->commuted(Fn::Add)) {
    if (as_mean(mean) && epsilon.number()) return normalized(u, as_mean(mean), *epsilon.number());
  }
  return nullptr;
}

}  // namespace

void recognize_norms(Graph& graph) {
  rewrite(graph, [](const Value& /*old*/, const Value& node) {
    const Formula y(node);
    Value norm = y.is(Fn::Div) ? as_norm(y[0], y[1], false) : nullptr;
    for (const auto& [u, factor] : y.commuted(Fn::Mul)) norm = norm ? norm : as_norm(u, factor, true);
    return norm && norm->shape == node->shape ? stored_as(norm, node->dtype) : node;
  });
}

}  // namespace ingot::passes
