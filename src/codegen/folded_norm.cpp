#include "codegen/folded_norm.h"

#include <bit>
#include <utility>

namespace ingot::codegen {
namespace {

void apply_in_epilogue(const FoldedNorm& norm, const std::optional<Gate>& gate, Finish& finish) {
  using ir::Fn;
  ir::Expr given = std::exchange(finish.expr, {});
  if (given.empty()) given.operand(0, *finish.value);
  ir::Expr& expr = finish.expr;
  const auto add_operand = [&](const View& view) {
    finish.operands.push_back(view);
    return expr.operand(static_cast<int>(finish.operands.size()), DType::F32);
  };
  std::vector<int> sums;
  for (const View& view : norm.column_sums) {
    const View row = view.regrouped({{}, {}, {0, 1}});
    sums.push_back(add_operand(row.with(broadcast(row.layout, finish.result.layout.shape()))));
  }
  const int mean = add_operand(finish.result), scale = add_operand(finish.result);
  const auto apply = [&](Fn fn, int a, int b) { return expr.apply(fn, DType::F32, {a, b}); };

  std::vector<int> moved;
  for (ir::Step step : given.steps) {
    for (int& argument : step.arguments) argument = moved[argument];
    expr.steps.push_back(step);
    int value = static_cast<int>(expr.steps.size()) - 1;
    const auto is_operand = [&](size_t i) {
      return step.fn == Fn::Operand && step.operand == static_cast<int>(i);
    };
    const bool is_gate = gate && is_operand(gate->operand + 1);
    if (norm.operand ? is_operand(*norm.operand + 1) : is_operand(0) || is_gate) {
      if (!norm.is_rms)
        value = apply(Fn::Sub, value, norm.operand ? mean : apply(Fn::Mul, mean, sums[is_gate ? 1 : 0]));
      value = apply(Fn::Mul, value, scale);
    }
    moved.push_back(value);
  }
}

}  // namespace

Product form_at(Product product, int64_t rows) {
  Finish& finish = product.finish;
  if (finish.moments && rows > finish.moments->most_rows) finish.moments.reset();
  if (product.norm && rows > product.norm->most_rows) product.norm.reset();
  if (const std::optional<FoldedNorm>& norm = product.norm) {
    (norm->operand ? finish.operands[*norm->operand] : product.a) = norm->input;
    apply_in_epilogue(*norm, product.gate, finish);
  }
  return product;
}

Content plain_moments(const FoldedNorm& norm) {
  return {norm.parts, [](int64_t i) { return i % 2 * std::bit_cast<int32_t>(1.0F); }};
}

void render_norm(Writer& writer, const FoldedNorm& norm) {
  writer.constant("norm_parts", norm.parts.layout.size(0).constant());
  writer.flag("norm_is_rms", norm.is_rms);
  writer.flag("norm_centres_a", !norm.is_rms && !norm.operand);
  writer.configure(formatted("static constexpr float epsilon = {};", literal(norm.epsilon, DType::F32)));
  writer.load_function("moments", norm.parts, {"part", "row", "field"}, 2);
}

}  // namespace ingot::codegen
