// The HIP runtime, opened at run time. It is declared here so that building Ingot needs no ROCm, and a test
// holds each declaration against AMD's headers.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>

namespace ingot::gpu {

// Each function and its parameters, with `void` for what a handle points to and `int` for an enumeration.
// All return an error code, and all exist in ROCm 6.0.
#define INGOT_HIP_FUNCTIONS(X)                                                                          \
  X(hipRuntimeGetVersion, int*)                                                                         \
  X(hipGetDeviceCount, int*)                                                                            \
  X(hipGetDevicePropertiesR0600, void*, int)                                                            \
  X(hipGetDevice, int*)                                                                                 \
  X(hipSetDevice, int)                                                                                  \
  X(hipGetLastError)                                                                                    \
  X(hipThreadExchangeStreamCaptureMode, int*)                                                           \
  X(hipMemGetInfo, size_t*, size_t*)                                                                    \
  X(hipMalloc, void**, size_t)                                                                          \
  X(hipFree, void*)                                                                                     \
  X(hipHostMalloc, void**, size_t, unsigned)                                                            \
  X(hipHostGetDevicePointer, void**, void*, unsigned)                                                   \
  X(hipHostFree, void*)                                                                                 \
  X(hipMemcpyAsync, void*, const void*, size_t, int, void*)                                             \
  X(hipMemsetAsync, void*, int, size_t, void*)                                                          \
  X(hipModuleLoadData, void**, const void*)                                                             \
  X(hipModuleUnload, void*)                                                                             \
  X(hipModuleGetFunction, void**, void*, const char*)                                                   \
  X(hipModuleLaunchKernel, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    void*, void**, void**)                                                                              \
  X(hipStreamCreateWithFlags, void**, unsigned)                                                         \
  X(hipStreamDestroy, void*)                                                                            \
  X(hipStreamSynchronize, void*)                                                                        \
  X(hipStreamWaitEvent, void*, void*, unsigned)                                                         \
  X(hipStreamIsCapturing, void*, int*)                                                                  \
  X(hipStreamBeginCapture, void*, int)                                                                  \
  X(hipStreamEndCapture, void*, void**)                                                                 \
  X(hipGraphInstantiateWithFlags, void**, void*, unsigned long long)                                    \
  X(hipGraphDestroy, void*)                                                                             \
  X(hipGraphLaunch, void*, void*)                                                                       \
  X(hipGraphExecDestroy, void*)                                                                         \
  X(hipEventCreateWithFlags, void**, unsigned)                                                          \
  X(hipEventDestroy, void*)                                                                             \
  X(hipEventRecord, void*, void*)                                                                       \
  X(hipEventElapsedTime, float*, void*, void*)

// Each constant: our name, AMD's, and its value.
#define INGOT_HIP_CONSTANTS(X)                    \
  X(kOutOfMemory, hipErrorOutOfMemory, 2)         \
  X(kNoDevice, hipErrorNoDevice, 100)             \
  X(kNoBinary, hipErrorNoBinaryForGpu, 209)       \
  X(kInvalidImage, hipErrorInvalidImage, 200)     \
  X(kToDevice, hipMemcpyHostToDevice, 1)          \
  X(kToHost, hipMemcpyDeviceToHost, 2)            \
  X(kOnDevice, hipMemcpyDeviceToDevice, 3)        \
  X(kMapped, hipHostMallocMapped, 2)              \
  X(kCoherent, hipHostMallocCoherent, 0x40000000) \
  X(kNonBlocking, hipStreamNonBlocking, 1)        \
  X(kNotCapturing, hipStreamCaptureStatusNone, 0) \
  X(kRelaxed, hipStreamCaptureModeRelaxed, 2)     \
  X(kNoTiming, hipEventDisableTiming, 2)

// hipDeviceProp_tR0600, whose layout is fixed.
struct HipProperties {
  std::array<char, 256> name;
  std::array<char, 32> skipped0;
  size_t bytes;
  std::array<char, 92> skipped1;
  int compute_units;
  std::array<char, 768> skipped2;
  std::array<char, 256> architecture;  // "gfx942:sramecc+:xnack-"
  std::array<char, 56> skipped3;
};

struct HipRuntime {
#define INGOT_DECLARE(name, ...) int (*name)(__VA_ARGS__) = nullptr;  // NOLINT(bugprone-macro-parentheses)
  INGOT_HIP_FUNCTIONS(INGOT_DECLARE)
#undef INGOT_DECLARE
  const char* (*hipGetErrorString)(int) = nullptr;
#define INGOT_DECLARE(ours, theirs, value) static constexpr int ours = value;
  INGOT_HIP_CONSTANTS(INGOT_DECLARE)
#undef INGOT_DECLARE

  // Throws "cannot <action>: <HIP's words>", with a remedy where there is one.
  void check(int status, std::string_view action) const;
};

const HipRuntime& hip_runtime();

// A library of ROCm 6 or 7: the one that the process has already, as under PyTorch, or else that in
// $ROCM_PATH, in /opt/rocm or on the library path. Null if there is none.
void* open_rocm_library(const std::string& name);

}  // namespace ingot::gpu
