#include "compiler/api.h"

#include <algorithm>

#include "base/format.h"
#include "ingot/compile.h"

namespace ingot {
namespace compiler {
namespace {

constexpr std::string_view kGpuTarget = "sm_90";

void check_choice(std::string_view option, const std::string& value,
                  const std::vector<std::string>& supported, const std::vector<std::string>& planned) {
  if (value.empty() || std::count(supported.begin(), supported.end(), value) != 0) return;
  const bool is_planned = std::count(planned.begin(), planned.end(), value) != 0;
  fail(ErrorKind::Compile, "{} '{}' is {}; use one of {}", option, value,
       is_planned ? "not supported yet" : "unknown", join(supported, ", "));
}

bool has_supported_gpu() {
  try {
    const std::vector<gpu::Description> gpus = gpu::list_gpus();
    return std::any_of(gpus.begin(), gpus.end(), [](const auto& gpu) { return gpu.target == kGpuTarget; });
  } catch (const Error&) {
    return false;  // no driver, or no GPU
  }
}

}  // namespace

std::string resolve_target(const std::string& target, const std::string& precision,
                           const std::string& device) {
  check_choice("target", target, {"cpu", std::string(kGpuTarget)}, {"sm_80", "gfx90a", "gfx942"});
  check_choice("precision", precision, {"fp16", "bf16", "fp32"}, {"tf32", "tf32x3"});
  if (!target.empty()) return target;
  const bool on_gpu = device.empty() ? has_supported_gpu() : device != "cpu";
  return std::string(on_gpu ? kGpuTarget : "cpu");
}

std::shared_ptr<runtime::Engine> make_engine(const ir::Graph& graph, Request request) {
  Options& options = request.options;
  options.target = resolve_target(options.target, options.precision, request.device);
  runtime::Placement placement = runtime::place(options.target, request.device);
  options.timer = placement.name == "emulator" ? nullptr : placement.device.get();

  plan::Plan plan = compile(graph, options);
  plan.metadata.merge(request.metadata);
  std::vector<HostTensor> weights;
  weights.reserve(graph.weights.size());
  for (const ir::Weight& weight : graph.weights) weights.push_back(weight.value);
  return std::make_shared<runtime::Engine>(std::move(plan), std::move(weights), std::move(placement),
                                           request.poison);
}

}  // namespace compiler

Model compile(const Graph& graph, const CompileOptions& options) {
  return Model(compiler::make_engine(graph.ir(), {{options.target, options.precision}, options.device}));
}

}  // namespace ingot
