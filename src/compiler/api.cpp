#include "compiler/api.h"

#include <algorithm>
#include <cmath>

#include "base/format.h"
#include "compiler/generation.h"
#include "gpu/gpus.h"
#include "ingot/compile.h"

namespace ingot {
namespace compiler {
namespace {

void check_choice(std::string_view option, const std::string& value,
                  const std::vector<std::string>& supported) {
  if (!value.empty() && !contains(supported, value))
    fail(ErrorKind::Compile, "{} '{}' is unknown; use one of {}", option, value, join(supported, ", "));
}

// Of the named GPU, or with no name, of the first that has one. Empty if there is none.
std::string best_target(const std::string& device) {
  for (const gpu::Description& gpu : gpu::all_gpus()) {
    const std::vector<std::string> targets = targets_for(gpu.target);
    if (!targets.empty() && gpu.device.starts_with(device)) return targets[0];
  }
  return "";
}

// Its graph has been through the passes already. It runs few times, so nothing is fused or tuned.
std::shared_ptr<runtime::Engine> make_observer(const ir::Graph& graph, const Request& request, bool has_gpu) {
  return make_engine({{"forward", graph}}, {.options = {.target = has_gpu ? request.options.target : "cpu",
                                                        .optimize = false,
                                                        .shortlist = 0,
                                                        .is_stored = true},
                                            .device = has_gpu ? request.device : "cpu",
                                            .metadata = request.metadata});
}

std::vector<float> greatest_outputs(runtime::Engine& observer,
                                    const std::vector<std::vector<TensorView>>& batches) {
  const int64_t count = observer.plan().outputs[0].shape[0].constant();
  std::vector<float> greatest(count), found(count);
  for (const std::vector<TensorView>& inputs : batches) {
    observer.run(inputs, std::array{TensorView{found.data(), DType::F32, {count}}}, nullptr);
    std::ranges::transform(greatest, found, greatest.begin(),
                           [](float a, float b) { return a > b || std::isnan(a) ? a : b; });
  }
  return greatest;
}

void give_values(ir::Graph& graph, const Weights& values) {
  for (ir::Weight& weight : graph.weights) {
    for (const std::string& name : weight.names) {
      if (weight.swappable && values.contains(name)) weight.value = values.at(name);
    }
  }
}

}  // namespace

std::string resolve_target(const std::string& target, const std::string& precision,
                           const std::string& device) {
  std::vector<std::string> targets{"cpu"};
  for (const Target& each : all_targets()) targets.emplace_back(each.name);
  std::ranges::sort(targets);
  check_choice("target", target, targets);
  check_choice("precision", precision, {"fp16", "bf16", "fp32", "tf32x3", "tf32", "fp8", "int8"});
  if (!target.empty()) return target;
  if (device == "cpu" || device == "emulator")
    return std::string(device == "cpu" ? "cpu" : all_targets()[0].name);
  if (std::string best = best_target(device); !best.empty()) return best;
  if (device.empty()) return "cpu";
  // Placing the model then says what is wrong.
  return std::string(default_target(device.starts_with("hip") ? Vendor::Amd : Vendor::Nvidia).name);
}

std::shared_ptr<runtime::Engine> make_engine(std::vector<Entry> entries, Request request) {
  Options& options = request.options;
  options.target = resolve_target(options.target, options.precision, request.device);
  runtime::Placement placement = runtime::place(options.target, request.device);
  if (placement.name != "emulator" || options.shortlist) options.timer = placement.device.get();
  if (placement.device) options.multiprocessors = placement.device->description.multiprocessors;

  if (request.calibrate) {
    const bool has_gpu = placement.device && placement.name != "emulator";
    options.measure = [&, has_gpu](const ir::Graph& graph) {
      return request.calibrate(make_observer(graph, request, has_gpu));
    };
  }
  if (request.metadata.contains("parameters"))
    options.parameters = std::stoul(request.metadata["parameters"]);
  for (Entry& entry : entries) give_values(entry.graph, request.weights);
  if (request.metadata.contains("generation")) add_generation_entries(entries);
  entries.at(0).metadata.insert(request.metadata.begin(), request.metadata.end());
  return std::make_shared<runtime::Engine>(compile(std::move(entries), options), std::move(placement),
                                           request.poison);
}

}  // namespace compiler

Model compile(const Graph& graph, const CompileOptions& options) {
  compiler::Request request{{.target = options.target,
                             .precision = options.precision,
                             .keep_fp32 = options.keep_fp32,
                             .remove_padding = options.remove_padding,
                             .weight_precision = options.weight_precision,
                             .keep_16bit = options.keep_16bit,
                             .drop_wide_weights = options.drop_wide_weights},
                            options.device};
  if (!options.calibration.empty())
    request.calibrate = [&](const auto& observer) {
      return compiler::greatest_outputs(*observer, options.calibration);
    };
  return Model(compiler::make_engine({{"forward", graph.ir()}}, request));
}

}  // namespace ingot
