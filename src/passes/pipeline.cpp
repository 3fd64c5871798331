#include <functional>

#include "passes/passes.h"

namespace ingot::passes {
namespace {

struct NamedPass {
  const char* name;
  std::function<void(ir::Graph&)> run;
  bool is_wanted = true;
};

void run_passes(const std::vector<NamedPass>& pipeline, ir::Graph& graph, const Observer& observe) {
  for (const auto& [name, run, is_wanted] : pipeline) {
    if (!is_wanted) continue;
    run(graph);
    // First, so that a graph which the verifier refuses can be read.
    if (observe) observe(name, graph);
    // A jagged graph reads stand-ins for its inputs, which the verifier does not know.
    if (!graph.jagged) ir::verify(graph);
  }
}

}  // namespace

std::vector<CountedOutput> legalize(ir::Graph& graph, const Observer& observe) {
  std::vector<CountedOutput> counted;
  run_passes(
      {{"bound_counted", [&](ir::Graph& g) { counted = bound_counted(g); }}, {"pack_jagged", pack_jagged}},
      graph, observe);
  return counted;
}

void optimize(ir::Graph& graph, const std::optional<Precision>& precision,
              const std::optional<Quantization>& quantization, bool removes_padding,
              const Abilities& abilities, const Observer& observe) {
  if (precision) check_kept_layers(graph, "keep_fp32", precision->keep_fp32);
  std::set<std::string> narrowed;
  const std::vector<NamedPass> pipeline{
      {"simplify", simplify},
      {"recognize_attention", recognize_attention},
      {"recognize_norms", recognize_norms},
      {"recognize_gelu", recognize_gelu},
      {"hoist_slices", [](ir::Graph& g) { hoist_slices(g), simplify(g); }, !removes_padding},
      {"transpose_linears", transpose_linears, abilities.reads_transposed},
      {"sink_views", sink_views},
      {"absorb_padding", absorb_padding},
      {"gather_within_rows", gather_within_rows},
      {"merge_duplicates", merge_duplicates},
      {"fold_batch_norm", [&](ir::Graph& g) { fold_batch_norm(g, precision); }},
      {"absorb_scales", [&](ir::Graph& g) { absorb_scales(g, precision); }},
      {"merge_parallel_matmuls", merge_parallel_matmuls},
      {"split_gated_matmuls", split_gated_matmuls},
      // After the folds, so that they happen at the checkpoint's precision.
      {"convert_precision", [&](ir::Graph& g) { narrowed = convert_precision(g, precision.value()); },
       precision.has_value()},
      {"multiply_levels", [&](ir::Graph& g) { multiply_levels(g, abilities.has_int8); }},
      {"widen_narrow_convolutions",
       [&](ir::Graph& g) { widen_narrow_convolutions(g, abilities.has_halo_kernel); }},
      {"expand_short_products", expand_short_products},
      {"fold_input_scales", fold_input_scales},
      {"simplify", simplify},
      {"sink_views", sink_views},
      {"merge_duplicates", merge_duplicates},
      // Only where the norm then needs no launch, since it costs a rounding of the weights.
      {"fold_norm_scales", [](ir::Graph& g) { fold_norm_scales(g), merge_duplicates(g); },
       abilities.folds_norms && !quantization},
      {"fuse_pointwise", fuse_pointwise},
      {"fuse_attention_masks", fuse_attention_masks},
      // Here, where it can be seen which keys each attention hides.
      {"remove_padding",
       [](ir::Graph& g) {
         for (const auto pass : {remove_padding, simplify, sink_views, merge_duplicates, fuse_pointwise})
           pass(g);
       },
       removes_padding},
      {"propagate_faults", propagate_faults},
      {"narrow_indices", narrow_indices},
      {"lift_views", lift_views},
      {"split_over_parts", split_over_parts},
      {"fuse_concatenations", fuse_concatenations},
      {"fuse_pointwise", fuse_pointwise},
      // Again, now that a rotary embedding is one node.
      {"split_over_parts", split_over_parts},
      {"derive_layouts", derive_layouts},
      {"merge_duplicates", merge_duplicates},
      {"fuse_epilogues", fuse_epilogues},
      {"hoist_rolls", hoist_rolls},
      {"fold_upsampling", fold_upsampling},
      {"nest_concatenations", nest_concatenations},
      // Last, when it is known what is stored.
      {"quantize_activations",
       [&](ir::Graph& g) { quantize_activations(g, quantization.value()), fuse_epilogues(g); },
       quantization && quantization->activations},
      {"quantize_attention", [&](ir::Graph& g) { quantize_attention(g, quantization.value()); },
       quantization && quantization->activations && abilities.narrows_attention},
      {"quantize_weights",
       [&](ir::Graph& g) { quantize_weights(g, quantization.value()), fuse_epilogues(g); },
       quantization.has_value()},
      {"round_before_tests", [&](ir::Graph& g) { round_before_tests(g, narrowed); }},
      {"check_overflow", [&](ir::Graph& g) { check_overflow(g, narrowed); },
       precision && precision->dtype == DType::F16},
  };
  run_passes(pipeline, graph, observe);
}

}  // namespace ingot::passes
