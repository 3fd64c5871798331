#include "compiler/compile.h"

#include "base/cache.h"
#include "base/format.h"
#include "passes/passes.h"
#include "tune/cache.h"
#include "tune/nvrtc.h"
#include "tune/tune.h"

namespace ingot::compiler {
namespace {

std::optional<DType> parse_precision(const std::string& name) {
  if (name.empty()) return std::nullopt;
  if (name == "fp16") return DType::F16;
  if (name == "bf16") return DType::BF16;
  if (name == "fp32") return DType::F32;
  fail(ErrorKind::Compile, "precision '{}' is not supported; use fp16, bf16 or fp32", name);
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

void add_kernels(const ir::Graph& graph, const Options& options, plan::Plan& plan) {
  const codegen::Program program = codegen::lower(graph);
  for (size_t i = 0; i < plan.inputs.size(); ++i) plan.inputs[i].buffer = program.inputs[i];
  for (size_t i = 0; i < plan.outputs.size(); ++i) plan.outputs[i].buffer = program.outputs[i];
  for (size_t i = 0; i < plan.weights.size(); ++i) plan.weights[i].buffer = program.weights[i];
  plan.faults = program.faults;
  tune::choose_kernels(program, {options.timer, options.shortlist, options.choose, options.progress}, plan);
  codegen::plan_memory(program.buffers, plan);
}

}  // namespace

plan::Plan compile(const ir::Graph& source, const Options& options) {
  ir::Graph graph = source;
  ir::verify(graph);
  if (options.optimize) passes::optimize(graph, parse_precision(options.precision));
  plan::Plan plan = describe(graph, options.target);
  if (options.target != "cpu") add_kernels(graph, options, plan);
  return plan;
}

std::string kernel_compiler_version() { return tune::nvrtc_version(); }
void set_nvrtc_path(const std::string& library) { tune::set_nvrtc_path(library); }
std::string cache_directory() { return ingot::cache_directory(); }

}  // namespace ingot::compiler
