// A HIP runtime with two GPUs that run no kernel. It prints what it is asked to launch, and at exit what is
// left.
#include <hip/hip_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>

struct ihipStream_t {
  bool is_capturing = false;
};

namespace {

struct Handles {
  std::set<void*> live;
  ~Handles() { std::printf("%zu handles are left\n", live.size()); }
} handles;
thread_local int current = 0;

template <class Handle>
hipError_t make(Handle** handle, size_t bytes = 1) {
  *handle = static_cast<Handle*>(std::aligned_alloc(256, (bytes + 255) / 256 * 256));
  std::memset(static_cast<void*>(*handle), 0, bytes);
  handles.live.insert(*handle);
  return hipSuccess;
}

hipError_t use(void* handle) { return handles.live.contains(handle) ? hipSuccess : hipErrorInvalidHandle; }

hipError_t destroy(void* handle) {
  if (handles.live.erase(handle) == 0) std::abort();
  std::free(handle);
  return hipSuccess;
}

}  // namespace

// clang-format off
const char* hipGetErrorString(hipError_t) { return "refused"; }
hipError_t hipGetLastError() { return hipSuccess; }
hipError_t hipRuntimeGetVersion(int* version) { return *version = 60342134, hipSuccess; }
hipError_t hipGetDeviceCount(int* count) { return *count = 2, hipSuccess; }
hipError_t hipGetDevice(int* ordinal) { return *ordinal = current, hipSuccess; }
hipError_t hipSetDevice(int ordinal) { return current = ordinal, hipSuccess; }
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode*) { return hipSuccess; }
hipError_t hipMemGetInfo(size_t* free, size_t* total) { return *free = 1 << 29, *total = 1 << 30, hipSuccess; }
hipError_t hipMalloc(void** data, size_t bytes) { return bytes > 1 << 29 ? hipErrorOutOfMemory : make(data, bytes); }
hipError_t hipFree(void* data) { return destroy(data); }
hipError_t hipHostMalloc(void** data, size_t bytes, unsigned) { return make(data, bytes); }
hipError_t hipHostGetDevicePointer(void** device, void* host, unsigned) { return *device = host, use(host); }
hipError_t hipHostFree(void* data) { return destroy(data); }
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind, hipStream_t) { return std::memcpy(to, from, bytes), hipSuccess; }
hipError_t hipMemsetAsync(void* to, int byte, size_t bytes, hipStream_t) { return std::memset(to, byte, bytes), hipSuccess; }
hipError_t hipModuleLoadData(hipModule_t* module, const void* image) { return std::memcmp(image, "\177ELF", 4) == 0 ? make(module) : hipErrorInvalidImage; }
hipError_t hipModuleUnload(hipModule_t module) { return destroy(module); }
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char*) { return *function = reinterpret_cast<hipFunction_t>(module), use(module); }
hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned) { return make(stream); }
hipError_t hipStreamDestroy(hipStream_t stream) { return destroy(stream); }
hipError_t hipStreamSynchronize(hipStream_t) { return hipSuccess; }
hipError_t hipStreamWaitEvent(hipStream_t, hipEvent_t event, unsigned) { return use(event); }
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus* status) { return *status = hipStreamCaptureStatus(stream->is_capturing), hipSuccess; }
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode) { return stream->is_capturing = true, hipSuccess; }
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) { return stream->is_capturing = false, make(graph); }
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* ready, hipGraph_t, unsigned long long) { return make(ready); }
hipError_t hipGraphDestroy(hipGraph_t graph) { return destroy(graph); }
hipError_t hipGraphLaunch(hipGraphExec_t ready, hipStream_t) { return std::printf("graph on %d\n", current), use(ready); }
hipError_t hipGraphExecDestroy(hipGraphExec_t ready) { return destroy(ready); }
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) { return make(event); }
hipError_t hipEventDestroy(hipEvent_t event) { return destroy(event); }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t) { return use(event); }
hipError_t hipEventElapsedTime(float* time, hipEvent_t, hipEvent_t) { return *time = 1, hipSuccess; }
// clang-format on

hipError_t hipGetDevicePropertiesR0600(hipDeviceProp_tR0600* gpu, int ordinal) {
  *gpu = {};
  std::strcpy(gpu->name, ordinal == 0 ? "AMD Radeon" : "AMD Instinct MI300X");
  std::strcpy(gpu->gcnArchName, ordinal == 0 ? "gfx1100" : "gfx942:sramecc+:xnack-");
  gpu->totalGlobalMem = 1 << 30, gpu->multiProcessorCount = 304;
  return hipSuccess;
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned, unsigned, unsigned, unsigned threads,
                                 unsigned, unsigned, unsigned, hipStream_t stream, void**, void**) {
  std::printf("%s %u threads on %d\n", stream != nullptr && stream->is_capturing ? "captured" : "launched",
              threads, current);
  return use(function);
}
