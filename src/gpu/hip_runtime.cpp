#include "gpu/hip_runtime.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>

#include "base/format.h"
#include "gpu/gpus.h"

namespace ingot::gpu {
namespace {

HipRuntime open_hip_runtime() {
  void* library = open_rocm_library("libamdhip64.so");
  if (library == nullptr) {
    fail(ErrorKind::Device,
         "no HIP runtime was found; install ROCm 6 or 7, and set ROCM_PATH if it is not in /opt/rocm");
  }
  HipRuntime hip;
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) fail(ErrorKind::Device, "the HIP runtime lacks {}; update ROCm", name);
  };
#define INGOT_FIND(name, ...) find(hip.name, #name);
  INGOT_HIP_FUNCTIONS(INGOT_FIND)
  INGOT_FIND(hipGetErrorString)
#undef INGOT_FIND
  return hip;
}

}  // namespace

void* open_rocm_library(const std::string& name) {
  const char* chosen = std::getenv("ROCM_PATH");
  const std::string folder = formatted("{}/lib/", chosen != nullptr ? chosen : "/opt/rocm");
  for (const auto& [place, flags] : {std::pair<std::string, int>{"", RTLD_NOLOAD}, {folder, 0}, {"", 0}}) {
    for (const char* version : {".7", ".6"}) {
      const std::string path = place + name + version;
      if (void* library = dlopen(path.c_str(), RTLD_NOW | flags)) return library;
      if (place == folder && access(path.c_str(), F_OK) == 0)
        fail(ErrorKind::Device, "ROCm does not load ({}); put {} on LD_LIBRARY_PATH", dlerror(), folder);
    }
  }
  return nullptr;
}

void HipRuntime::check(int status, std::string_view action) const {
  if (status == 0) return;
  hipGetLastError();  // HIP keeps it, and the caller's own next check would find it
  const char* remedy = status == kNoDevice
                           ? "; check rocminfo, HIP_VISIBLE_DEVICES, and that you may open /dev/kfd"
                       : status == kNoBinary || status == kInvalidImage
                           ? "; update ROCm, or compile the model with this machine's"
                           : "";
  fail(ErrorKind::Device, "cannot {}: {} (HIP error {}){}", action, hipGetErrorString(status), status,
       remedy);
}

const HipRuntime& hip_runtime() {
  static const HipRuntime kRuntime = open_hip_runtime();
  return kRuntime;
}

std::string hip_version() {
  int version = 0;
  hip_runtime().check(hip_runtime().hipRuntimeGetVersion(&version), "ask for HIP's version");
  return formatted("{}.{}", version / 10'000'000, version / 100'000 % 100);
}

std::vector<Description> list_hip_gpus() {
  const HipRuntime& hip = hip_runtime();
  int count = 0;
  const int status = hip.hipGetDeviceCount(&count);
  hip.check(status == 0 && count == 0 ? HipRuntime::kNoDevice : status, "find an AMD GPU");
  std::vector<Description> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    HipProperties gpu{};
    hip.check(hip.hipGetDevicePropertiesR0600(&gpu, ordinal), "query the GPU");
    const std::string architecture = gpu.architecture.data();
    gpus.push_back({formatted("hip:{}", ordinal), gpu.name.data(),
                    architecture.substr(0, architecture.find(':')), static_cast<int64_t>(gpu.bytes),
                    gpu.compute_units, ordinal});
  }
  return gpus;
}

}  // namespace ingot::gpu
