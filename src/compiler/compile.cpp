#include "compiler/compile.h"

#include "base/format.h"
#include "base/interrupt.h"
#include "codegen/lower/lower.h"
#include "codegen/pipeline.h"
#include "ir/rules.h"
#include "passes/passes.h"
#include "tune/binaries.h"
#include "tune/compilers.h"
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
  const auto entry = [](const passes::CountedOutput& each) {
    return formatted("[{}, {}]", each.output, each.axes);
  };
  return formatted("[{}]", join(transformed(counted, entry), ", "));
}

void refuse_device_code(const ir::Graph& graph) {
  for (const ir::Value& node : ir::topological_order(graph)) {
    const auto is_custom = [](const ir::Instruction& each) { return each.fn == ir::Fn::Custom; };
    if (node->is<ir::op::Custom>() || node->expr().any_of(is_custom)) {
      const ir::LayerScope scope(node->layers);
      ir::refuse(
          "a custom operator is device code, which the target 'cpu' cannot run; pass a GPU target, with "
          "device='emulator' where there is no GPU");
    }
  }
}

codegen::Machine machine_for(const Target& target, const Options& options) {
  codegen::Machine machine{&target, options.multiprocessors};
  if (machine.has_mfma()) return machine;  // which multiplies whole floats
  if (options.precision == "tf32") machine.fp32 = codegen::Arithmetic::Tensor;
  if (options.precision == "tf32x3") machine.fp32 = codegen::Arithmetic::Tf32x3;
  return machine;
}

void add_kernels(const ir::Graph& graph, const Target& target, const Options& options, plan::Plan& plan) {
  const auto observe = [&](const std::string& stage, const codegen::Program& now) {
    check_interrupt();
    if (options.dump) options.dump(stage + ".steps", to_string(now));
  };
  codegen::Program program =
      codegen::lower(graph, machine_for(target, options), options.parameters, options.optimize);
  codegen::run_step_passes(program, options.optimize, observe);
  const tune::Options tuning{options.timer, options.shortlist.value_or(kShortlist), options.choose,
                             options.progress};
  tune::choose_candidates(program, graph.guards, tuning);
  observe("tune", program);
  codegen::write_plan(program, plan);
  std::vector<plan::Kernel*> kernels;
  for (plan::Kernel& kernel : plan.kernels) kernels.push_back(&kernel);
  tune::compile_all(kernels, target, "compiling kernels", tuning);
}

}  // namespace

plan::Plan compile(const ir::Graph& source, const Options& options) {
  ir::Graph graph = source;
  const Target* target = find_target(options.target);
  if (target == nullptr) refuse_device_code(graph);
  const auto observe = [&](const std::string& stage, const ir::Graph& now) {
    check_interrupt();
    if (options.dump) options.dump(stage + ".graph", to_string(now));
  };
  std::vector<passes::CountedOutput> counted;
  if (!options.is_stored) {
    observe("import", graph);
    counted = passes::legalize(graph, observe);
  } else {
    ir::verify(graph);
  }
  if (options.optimize)
    passes::optimize(
        graph, conversion_of(options), options.remove_padding,
        target != nullptr
            ? passes::Abilities{target->has_wgmma, target->cores == MatrixCores::Mma, target->has_wgmma}
            : passes::Abilities{},
        observe);
  plan::Plan plan = describe(graph, options.target);
  if (!counted.empty()) plan.metadata["counted_outputs"] = as_json(counted);
  if (target != nullptr) add_kernels(graph, *target, options, plan);
  return plan;
}

std::string kernel_compiler_version(const std::string& target) {
  return target_named(target).vendor == Vendor::Amd ? tune::amd_compiler_version() : tune::nvrtc_version();
}

}  // namespace ingot::compiler
