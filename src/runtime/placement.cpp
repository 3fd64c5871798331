#include "runtime/placement.h"

#include "base/format.h"
#include "base/lists.h"
#include "gpu/gpus.h"

namespace ingot::runtime {
namespace {

std::string mismatch(const std::string& target, const gpu::Description& gpu) {
  const std::vector<std::string> targets = targets_for(gpu.target);
  return formatted(
      "the model is for {} and needs {}, but {} is {} ({}); run it on such a GPU, or compile it for the "
      "target '{}'",
      target, target_named(target).hardware, gpu.device, gpu.name, gpu.target,
      targets.empty() ? "cpu" : targets[0]);
}

Placement first_that_fits(const std::string& target) {
  std::vector<gpu::Description> gpus;
  try {
    gpus = gpu::list_gpus(target_named(target).vendor);
  } catch (const Error& error) {
    gpus = gpu::all_gpus();
    if (gpus.empty()) return {.refusal = formatted("the model is for {}, but {}", target, error.what())};
  }
  for (const gpu::Description& gpu : gpus) {
    if (contains(targets_for(gpu.target), target)) return {gpu.device, gpu::open_device(gpu.device)};
  }
  return {.refusal = mismatch(target, gpus[0]), .other_gpu = true};
}

}  // namespace

Placement place(const std::string& target, const std::string& device) {
  if (target == "cpu") {
    if (device.empty() || device == "cpu") return {"cpu"};
    fail(ErrorKind::Device,
         "the model is for the target 'cpu' and cannot run on '{}'; compile it for a GPU target", device);
  }
  if (device.empty()) return first_that_fits(target);
  if (device == "cpu") {
    fail(ErrorKind::Device, "the model is for {} and cannot run on 'cpu'; compile it for the target 'cpu'",
         target);
  }
  const std::string name = device == "cuda" || device == "hip" ? device + ":0" : device;
  const bool is_for_amd = target_named(target).vendor == Vendor::Amd;
  if (name.starts_with(is_for_amd ? "cuda:" : "hip:")) {
    fail(ErrorKind::Device,
         "the model is for {} and needs {}, but {} names a GPU of {}'s; use {}:N, or compile for that GPU",
         target, target_named(target).hardware, name, is_for_amd ? "NVIDIA" : "AMD",
         is_for_amd ? "hip" : "cuda");
  }
  std::shared_ptr<gpu::Device> opened = gpu::open_device(name, target_named(target));
  if (!contains(targets_for(opened->description.target), target))
    throw Error(ErrorKind::Device, mismatch(target, opened->description));
  return {name, std::move(opened)};
}

}  // namespace ingot::runtime
