#include "codegen/folded_norm.h"

#include <bit>
#include <utility>

namespace ingot::codegen {
namespace {

// A dynamic matmul changes kernels there, so that none waits for a merge that it does not use.
constexpr int64_t kMostInPlace = 2048;

const Names kMomentsAt{"part", "row", "field"};

}  // namespace

bool merges_in_place(int64_t rows) { return rows <= kMostInPlace; }

Variants lower_moment_merge(const FoldedNorm& norm) {
  constexpr int kThreads = 128;
  const Size rows = norm.parts.layout.size(1);
  if (merges_in_place(rows.max())) return {};
  Writer writer;
  writer.constant("parts", norm.parts.layout.size(0).constant());
  writer.size_function("rows", rows);
  writer.load_function("moments", norm.parts, kMomentsAt, 2);
  writer.write_function(norm.merged, kMomentsAt, 2);
  Variants variants = only(writer.finish(
      {"merge_moments", "row_moments.cuh", "merge_row_moments", ceil_div(rows, kThreads / 4), kThreads}));
  variants[0].when = at_least(rows, kMostInPlace + 1);
  return variants;
}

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

Content plain_moments(const FoldedNorm& norm, bool in_place) {
  return {in_place ? norm.parts : norm.merged,
          [](int64_t i) { return i % 2 * std::bit_cast<int32_t>(1.0F); }};
}

void render_norm(Writer& writer, const FoldedNorm& norm, bool in_place) {
  writer.constant("norm_parts", in_place ? norm.parts.layout.size(0).constant() : 0);
  writer.flag("norm_is_rms", norm.is_rms);
  writer.flag("norm_centres_a", !norm.is_rms && !norm.operand);
  writer.configure(formatted("static constexpr float epsilon = {};", literal(norm.epsilon, DType::F32)));
  writer.load_function("moments", in_place ? norm.parts : norm.merged, kMomentsAt, 2);
}

}  // namespace ingot::codegen
