// Picks the family of attention kernels, and renders the plain one.
#include "codegen/attention.h"

#include <algorithm>

#include "codegen/epilogue.h"
#include "codegen/tma.h"

namespace ingot::codegen {
namespace {

Rendered render_plain(const AttentionProblem& problem) {
  constexpr int kThreads = 128;
  const DType dtype = problem.inputs[0].dtype;
  const int64_t held = std::clamp<int64_t>(blocks_of(problem.value_size().max(), 32), 1, 8);
  Writer writer;
  writer.configure(formatted("using Number = {};", computed_type(dtype)));
  writer.constant("held", held);
  render_attention(writer, problem);
  writer.size_function("batches", problem.batches());
  const Names coordinates{"batch", "head", "row", "column"};
  for (int i = 0; i < 3; ++i) writer.load_function({"qkv"[i]}, problem.inputs[i], coordinates, 1);
  writer.write_function(problem.result, coordinates, 1);
  const Size warps =
      problem.batches() * problem.heads() * problem.queries() * ceil_div(problem.value_size(), held * 32);
  return writer.finish({"plain_attention", "attention/plain.cuh", "plain_attention",
                        ceil_div(warps, kThreads / 32), kThreads, kThreads * sum_bytes(dtype)});
}

bool suits_tiles(const AttentionProblem& problem) {
  const auto suits = [](const Size& size) { return size.min() > 0 && size.max() <= 256; };
  return has_tiled_kernels(problem.inputs[0].dtype) && suits(problem.head_size()) &&
         suits(problem.value_size()) && problem.keys().max() > 0 &&
         std::max(problem.keys().max(), problem.queries().max()) < int64_t{1} << 30;
}

}  // namespace

void render_attention(Writer& writer, const AttentionProblem& problem) {
  const DType dtype = problem.inputs[0].dtype;
  writer.configure(
      formatted("static constexpr {} scale = {};", computed_type(dtype), literal(problem.op.scale, dtype)));
  writer.flag("causal", problem.op.causal);
  writer.size_function("heads", problem.heads());
  writer.size_function("queries", problem.queries());
  writer.size_function("keys", problem.keys());
  writer.size_function("head_size", problem.head_size());
  writer.size_function("value_size", problem.value_size());
  const Names coordinates{"batch", "head", "query", "key"};
  Names operands;
  for (size_t i = 3; i < problem.inputs.size(); ++i) {
    operands.push_back(formatted("widen({}.lane[0])", writer.load(problem.inputs[i], coordinates, 1)));
  }
  writer.function(formatted("{} bias({})", computed_type(dtype), parameters(coordinates)),
                  problem.op.bias.empty() ? Names{"return 0;"}
                                          : render_expr(writer, problem.op.bias, operands, DType::F64));
}

bool attention_can_write(const View& result) {
  return !is_half(result.dtype) || tma_can_describe(result) ||
         !divisible(result.layout.size(3), row_alignment(result.dtype));
}

Variants lower_attention(const Site& site) {
  const auto problem = std::make_shared<AttentionProblem>(
      AttentionProblem{*site.node->as<ir::op::Attention>(), site.inputs, site.finish.result});
  if (!suits_tiles(*problem)) return only(render_plain(*problem));
  for (int i = 0; i < 3; ++i) problem->inputs[i] = tma_operand(site.inputs[i], site);
  const DType dtype = site.inputs[0].dtype;
  // The Hopper kernel stores by TMA too. Where that cannot work, Ampere's serves.
  const bool on_wgmma = site.machine.has_wgmma_for(dtype) && problem->result.dtype == dtype &&
                        tma_can_describe(problem->result) &&
                        divisible(problem->value_size(), row_alignment(dtype));

  constexpr int64_t kShort = 128;
  const Size keys = problem->keys();
  Variants variants = split_range(keys, {kShort}, {product(site.node->shape), keys, problem->head_size()});
  for (Variant& variant : variants) {
    const SymbolValues& at = variant.sample;
    variant.problem =
        formatted("attention {} {} {}x{}x{} size={},{}{}{}",
                  on_wgmma ? "wgmma" : to_string(site.machine.arithmetic_for(dtype)), dtype,
                  (problem->batches() * problem->heads()).evaluate(at), problem->queries().evaluate(at),
                  keys.evaluate(at), problem->head_size().max(), problem->value_size().max(),
                  problem->op.causal ? " causal" : "", problem->has_bias() ? " bias" : "");
    variant.candidates =
        on_wgmma ? sm90_attention_candidates(problem, at, &variant == &variants.back() ? keys.max() : kShort)
                 : sm80_attention_candidates(problem, at, site.machine);
    sort_candidates(variant);
  }
  return unless_empty(keys, problem->result, variants, [&] { return only(render_plain(*problem)); });
}

}  // namespace ingot::codegen
