#include "compiler/compile.h"

#include <algorithm>

#include "base/cache.h"
#include "base/format.h"
#include "base/interrupt.h"
#include "ir/rules.h"
#include "passes/passes.h"
#include "tune/amd_compiler.h"
#include "tune/cache.h"
#include "tune/nvrtc.h"
#include "tune/tune.h"

namespace ingot::compiler {
namespace {

constexpr int kShortlist = 12;

std::optional<passes::Precision> conversion_of(const Options& options) {
  const bool narrows = options.precision == "fp16" || options.precision == "bf16";
  if (!narrows && !options.keep_fp32.empty()) {
    fail(ErrorKind::Compile,
         "keep_fp32 exempts layers from a conversion; give precision 'fp16' or 'bf16' with it");
  }
  if (narrows)
    return passes::Precision{options.precision == "fp16" ? DType::F16 : DType::BF16, options.keep_fp32};
  return options.precision == "fp32" ? std::optional(passes::Precision{DType::F32}) : std::nullopt;
}

// All that a plan has on every target.
plan::Plan describe(const ir::Graph& graph, const std::string& target) {
  plan::Plan plan{.target = target, .symbols = graph.symbols, .guards = graph.guards};
  for (const ir::Value& input : graph.inputs) {
    const auto& declared = *input->as<ir::op::Input>();
    plan.inputs.push_back(
        {declared.name, input->dtype, input->shape, target == "cpu" ? std::vector<int>{} : declared.order});
  }
  for (const auto& [name, value] : graph.outputs) plan.outputs.push_back({name, value->dtype, value->shape});
  for (const ir::Weight& weight : graph.weights)
    plan.weights.push_back({weight.names, weight.dtype, weight.shape, weight.swappable});
  plan.graph = ir::serialize(graph);
  plan.graph_text = to_string(graph);
  return plan;
}

// [[output, [axes...]], ...]
std::string as_json(const std::vector<passes::CountedOutput>& counted) {
  std::vector<std::string> entries;
  entries.reserve(counted.size());
  for (const auto& [output, axes] : counted) entries.push_back(formatted("[{}, {}]", output, axes));
  return formatted("[{}]", join(entries, ", "));
}

void refuse_device_code(const ir::Graph& graph) {
  for (const ir::Value& node : ir::topological_order(graph)) {
    const auto* pointwise = node->as<ir::op::Pointwise>();
    const auto is_custom = [](const ir::Step& step) { return step.fn == ir::Fn::Custom; };
    if (node->is<ir::op::Custom>() ||
        (pointwise != nullptr &&
         std::any_of(pointwise->expr.steps.begin(), pointwise->expr.steps.end(), is_custom))) {
      const ir::LayerScope scope(node->layers);
      ir::refuse(
          "a custom operator is device code, which the target 'cpu' cannot run; pass a GPU target, with "
          "device='emulator' where there is no GPU");
    }
  }
}

void add_kernels(const ir::Graph& graph, const Options& options, plan::Plan& plan) {
  codegen::Program program =
      codegen::lower(graph, codegen::machine_for(options.target, options.precision), options.parameters);
  if (options.optimize) {
    codegen::fuse_projections(program);
    codegen::group_steps(program);
    codegen::refine_ranges(program);
  }
  for (size_t i = 0; i < plan.inputs.size(); ++i) plan.inputs[i].buffer = program.inputs[i];
  for (size_t i = 0; i < plan.outputs.size(); ++i) plan.outputs[i].buffer = program.outputs[i];
  for (size_t i = 0; i < plan.weights.size(); ++i) plan.weights[i].buffer = program.weights[i];
  plan.faults = program.faults;
  tune::choose_kernels(
      program, {options.timer, options.shortlist.value_or(kShortlist), options.choose, options.progress},
      plan);
  codegen::plan_memory(program.buffers, plan);
}

}  // namespace

plan::Plan compile(const ir::Graph& source, const Options& options) {
  ir::Graph graph = source;
  if (options.target == "cpu") refuse_device_code(graph);
  const auto observe = [&](const std::string& stage, const ir::Graph& now) {
    check_interrupt();
    if (options.dump) options.dump(stage, to_string(now));
  };
  std::vector<passes::CountedOutput> counted;
  if (!options.is_stored) {
    observe("import", graph);
    counted = passes::legalize(graph, observe);
  } else {
    ir::verify(graph);
  }
  if (options.optimize)
    passes::optimize(graph, conversion_of(options), options.remove_padding, options.target == "sm_90",
                     observe);
  plan::Plan plan = describe(graph, options.target);
  if (!counted.empty()) plan.metadata["counted_outputs"] = as_json(counted);
  if (options.target != "cpu") add_kernels(graph, options, plan);
  return plan;
}

std::string kernel_compiler_version(const std::string& target) {
  return codegen::machine_for(target, "").cdna ? tune::amd_compiler_version() : tune::nvrtc_version();
}

void set_nvrtc_path(const std::string& library) { tune::set_nvrtc_path(library); }
std::string cache_directory() { return ingot::cache_directory(); }

}  // namespace ingot::compiler
