#include "gpu/cuda_driver.h"

#include <dlfcn.h>

#include "base/format.h"
#include "gpu/gpus.h"

namespace ingot::gpu {
namespace {

constexpr int kOldestDriver = 12040;

std::string version_text(int version) { return formatted("{}.{}", version / 1000, version % 1000 / 10); }

void* find(void* library, const char* name) {
  void* address = dlsym(library, name);
  if (address == nullptr) fail(ErrorKind::Device, "the NVIDIA driver lacks {}; update the driver", name);
  return address;
}

CudaDriver open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    fail(
        ErrorKind::Device,
        "no NVIDIA driver was found ({}); install it, or in a container pass the GPU through, or compile for "
        "the target 'cpu'",
        dlerror());
  }
  CudaDriver driver;
  reinterpret_cast<decltype(&cuDriverGetVersion)>(find(library, "cuDriverGetVersion"))(&driver.version);
  if (driver.version < kOldestDriver) {
    fail(ErrorKind::Device,
         "the NVIDIA driver supports CUDA {}, but Ingot needs {} or later; update the driver",
         version_text(driver.version), version_text(kOldestDriver));
  }
#define INGOT_FIND(name, suffix) \
  driver.name = reinterpret_cast<decltype(driver.name)>(find(library, #name suffix));
  INGOT_CUDA_FUNCTIONS(INGOT_FIND)
#undef INGOT_FIND
  driver.check(driver.cuInit(0), "start the NVIDIA driver");
  return driver;
}

std::string remedy(CUresult status, int version) {
  switch (status) {
    case CUDA_ERROR_NO_DEVICE:
      return "; check nvidia-smi and CUDA_VISIBLE_DEVICES, or compile for the target 'cpu'";
    case CUDA_ERROR_STUB_LIBRARY: return "; take the toolkit's stubs off LD_LIBRARY_PATH";
    case CUDA_ERROR_SYSTEM_DRIVER_MISMATCH: return "; reboot if the driver was just updated";
    case CUDA_ERROR_NOT_INITIALIZED:
      return "; a forked process cannot use its parent's GPU, so spawn it instead";
    case CUDA_ERROR_INVALID_IMAGE:
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
      return formatted(
          "; the driver supports CUDA {}, so update it or compile with an NVRTC that is no newer",
          version_text(version));
    default: return "";
  }
}

}  // namespace

void CudaDriver::raise(CUresult status, std::string_view action) const {
  const char *name = nullptr, *text = nullptr;
  cuGetErrorName(status, &name);
  cuGetErrorString(status, &text);
  fail(ErrorKind::Device, "cannot {}: {} ({}){}", action, text != nullptr ? text : "unknown error",
       name != nullptr ? name : std::to_string(status), remedy(status, version));
}

CUdevice CudaDriver::device(int ordinal) const {
  CUdevice handle = 0;
  check(cuDeviceGet(&handle, ordinal), "find the GPU");
  return handle;
}

int CudaDriver::attribute(CUdevice device, CUdevice_attribute which) const {
  int value = 0;
  check(cuDeviceGetAttribute(&value, which, device), "query the GPU");
  return value;
}

const CudaDriver& cuda_driver() {
  static const CudaDriver driver = open_driver();
  return driver;
}

std::string cuda_version() { return version_text(cuda_driver().version); }

std::vector<Description> list_cuda_gpus() {
  const CudaDriver& cu = cuda_driver();
  int count = 0;
  cu.check(cu.cuDeviceGetCount(&count), "count the GPUs");
  if (count == 0) cu.raise(CUDA_ERROR_NO_DEVICE, "find a GPU");
  std::vector<Description> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    const CUdevice device = cu.device(ordinal);
    std::array<char, 256> name{};
    size_t bytes = 0;
    cu.check(cu.cuDeviceGetName(name.data(), name.size(), device), "query the GPU");
    cu.check(cu.cuDeviceTotalMem(&bytes, device), "query the GPU");
    const int major = cu.attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
    const int minor = cu.attribute(device, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    gpus.push_back({formatted("cuda:{}", ordinal), name.data(), formatted("sm_{}{}", major, minor),
                    static_cast<int64_t>(bytes),
                    cu.attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT), ordinal});
  }
  return gpus;
}

}  // namespace ingot::gpu
