#include "gpu/gpus.h"

#include <charconv>

#include "base/format.h"
#include "base/paths.h"

namespace ingot::gpu {
namespace {

// The number that follows the prefix to the end, or -1.
int number_after(std::string_view prefix, std::string_view text) {
  int number = -1;
  const bool is_whole = text.starts_with(prefix) &&
                        std::from_chars(text.begin() + prefix.size(), text.end(), number).ptr == text.end();
  return is_whole ? number : -1;
}

}  // namespace

std::vector<Description> list_gpus(Vendor vendor) {
  return vendor == Vendor::Amd ? list_hip_gpus() : list_cuda_gpus();
}

std::vector<Description> all_gpus() {
  std::vector<Description> gpus;
  for (const Vendor vendor : {Vendor::Nvidia, Vendor::Amd}) {
    try {
      for (Description& gpu : list_gpus(vendor)) gpus.push_back(std::move(gpu));
    } catch (const Error&) {  // no driver, or no GPU
    }
  }
  return gpus;
}

std::string driver_version(Vendor vendor) {
  return vendor == Vendor::Amd ? "HIP " + hip_version() : "CUDA " + cuda_version();
}

std::shared_ptr<Device> open_device(const std::string& name, const Target& target) {
  if (name == "emulator") {
    void* make = load_companion("libingot_emulator.so", "ingot_make_emulator");
    std::shared_ptr<Device> device;
    reinterpret_cast<decltype(&ingot_make_emulator)>(make)(target, &device);
    return device;
  }
  const bool is_amd = name.starts_with("hip");
  const int ordinal = number_after(is_amd ? "hip:" : "cuda:", name);
  if (ordinal < 0)
    fail(ErrorKind::Device, "device '{}' is unknown; use cuda:N, hip:N, cpu or emulator", name);
  const std::vector<Description> gpus = list_gpus(is_amd ? Vendor::Amd : Vendor::Nvidia);
  if (ordinal >= std::ssize(gpus))
    fail(ErrorKind::Device, "there is no {}; the last GPU here is {}", name, gpus.back().device);
  return (is_amd ? open_hip : open_cuda)(gpus[ordinal]);
}

}  // namespace ingot::gpu
