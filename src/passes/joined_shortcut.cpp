#include "passes/joined_shortcut.h"

#include "passes/expr_builder.h"
#include "passes/fold.h"
#include "passes/narrow_weights.h"
#include "passes/scaled_work.h"

namespace ingot::passes {

using namespace ir;

namespace {

// The coefficients of the two products, and the constant. Each varies by channel at most, or is absent.
using Coefficients = std::array<std::optional<Term>, 3>;
constexpr int kConstant = 2;

bool is_one_by_one(const Value& x) {
  const auto* op = x->as<op::Convolution>();
  return op != nullptr && op->depth.empty() && op->groups == 1 && op->window == Window{op->window.stride} &&
         x->inputs[1]->shape[1] * x->inputs[1]->shape[2] == 1;
}

std::optional<Coefficients> affine_operand(const Value& operand, const Value& shortcut) {
  if (operand == shortcut) return Coefficients{std::nullopt, 1.0};
  const Value& vector = without_broadcast(operand);
  if (!vector->is_constant || product(vector->shape) != vector->shape.back()) return std::nullopt;
  return Coefficients{std::nullopt, std::nullopt, wide(vector)};
}

std::optional<Coefficients> sum_or_product(Fn fn, Coefficients left, Coefficients right) {
  const auto is_constant = [](const Coefficients& x) { return !x[0] && !x[1]; };
  if (fn == Fn::Mul && is_constant(left)) std::swap(left, right);
  if (fn == Fn::Mul ? !is_constant(right) : fn != Fn::Add) return std::nullopt;
  for (size_t i = 0; i < left.size(); ++i) {
    const std::optional<Term>& other = right.at(fn == Fn::Mul ? kConstant : i);
    std::optional<Term>& own = left.at(i);
    if (other && (own || fn == Fn::Add)) own = own ? call(fn, {*own, *other}) : *other;
  }
  return left;
}

// Those of the epilogue's instructions that are affine in both products.
std::vector<std::optional<Coefficients>> affine_forms(const Epilogue& epilogue, const Value& shortcut) {
  std::vector<std::optional<Coefficients>> forms;
  for (const Instruction& each : epilogue.expr.instructions) {
    std::optional<Coefficients> form;
    if (each.fn == Fn::Operand) {
      form = each.operand == 0 ? Coefficients{1.0}
                               : affine_operand(epilogue.operands[each.operand - 1], shortcut);
    } else if (const Known number = each.fn == Fn::Scalar ? scalar_of(each) : std::nullopt) {
      form = {std::nullopt, std::nullopt, *number};
    } else if (each.arguments.size() == 2 && is_float(each.dtype)) {
      const auto &left = forms[each.arguments[0]], &right = forms[each.arguments[1]];
      if (left && right) form = sum_or_product(each.fn, *left, *right);
    }
    forms.push_back(form);
  }
  return forms;
}

std::optional<JoinedShortcut> joined_at(const Value& layer, const Value& shortcut, size_t place,
                                        const Coefficients& sum) {
  const auto by_channel = [&](int i) {
    const Value zeros = full({1, 1, 1, layer->shape.back()}, 0.0, DType::F32);
    return sum.at(i) ? build(zeros + sum.at(i).value_or(0.0)) : zeros;
  };
  const Value bare = without_epilogue(*layer);
  // Any other use of either product then shows as one of the shortcut.
  ExprBuilder builder;
  std::vector operands{builder.operand(shortcut)};
  for (const Value& operand : layer->epilogue.operands) operands.push_back(builder.operand(operand));
  Expr expr = layer->epilogue.expr;
  expr.instructions[place] = {
      .fn = Fn::Operand, .dtype = DType::F32, .operand = static_cast<int>(operands.size())};
  operands.push_back(builder.apply(
      Fn::Add, DType::F32,
      {builder.operand(bare), builder.operand(broadcast(by_channel(kConstant), layer->shape))}));
  auto [rest, read] = builder.finish(builder.append(expr, operands), bare);
  if (contains(read, shortcut)) return std::nullopt;
  Node joined = *layer;
  joined.epilogue = {std::move(rest), {read.begin() + 1, read.end()}};
  add_layers(joined.layers, shortcut->layers);
  const Shape filters{layer->shape.back(), 1, 1, 1};
  return JoinedShortcut{shortcut,
                        {reshape(by_channel(0), filters), reshape(by_channel(1), filters)},
                        make_node(std::move(joined))};
}

}  // namespace

std::optional<JoinedShortcut> joined_shortcut(const Value& layer, const Users& users) {
  if (!is_one_by_one(layer) || layer->as<op::Convolution>()->window != Window{}) return std::nullopt;
  for (const Value& other : layer->epilogue.operands) {
    // Under a stride its input is copied, which must cost less than storing its result.
    if (!is_one_by_one(other) || !other->epilogue.expr.empty() || users.only(other) != layer ||
        other == layer->inputs[0] || other->inputs[0]->shape.back().max() >= other->shape.back().min())
      continue;
    const std::vector<std::optional<Coefficients>> forms = affine_forms(layer->epilogue, other);
    for (size_t i = forms.size(); i-- > 0;) {
      if (const std::optional<Coefficients>& sum = forms[i]; sum && (*sum)[0] && (*sum)[1])
        return joined_at(layer, other, i, *sum);
    }
  }
  return std::nullopt;
}

}  // namespace ingot::passes
