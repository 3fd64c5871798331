#include "runtime/placement.h"

#include "base/format.h"

namespace ingot::runtime {
namespace {

std::string mismatch(const std::string& target, const std::string& device, const std::string& name,
                     const std::string& its_target) {
  return formatted("the model is for {}{}, but {} is {} ({}); run it on such a GPU, or compile it for {}",
                   target, target == "sm_90" ? " and needs Hopper's tensor cores (H100, H200)" : "", device,
                   name, its_target, its_target == "sm_90" ? "that target" : "the target 'cpu'");
}

Placement first_that_fits(const std::string& target) {
  std::vector<gpu::Description> gpus;
  try {
    gpus = gpu::list_gpus();
  } catch (const Error& error) {
    return {.refusal = formatted("the model is for {}, but {}", target, error.what())};
  }
  for (const gpu::Description& gpu : gpus) {
    if (gpu.target == target) return {gpu.device, gpu::open_device(gpu.device)};
  }
  return {.refusal = mismatch(target, gpus[0].device, gpus[0].name, gpus[0].target), .other_gpu = true};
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
  const std::string name = device == "cuda" ? "cuda:0" : device;
  std::shared_ptr<gpu::Device> opened = gpu::open_device(name);
  if (opened->target() != target)
    throw Error(ErrorKind::Device, mismatch(target, name, opened->name(), opened->target()));
  return {name, std::move(opened)};
}

}  // namespace ingot::runtime
