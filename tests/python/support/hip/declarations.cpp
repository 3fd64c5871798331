// Compiles only if Ingot's declarations of HIP agree with AMD's headers.
#define __HIP_DISABLE_CPP_FUNCTIONS__  // NOLINT(bugprone-reserved-identifier): leaves out their overloads
#include <hip/hip_runtime_api.h>

#include <type_traits>

#include "gpu/hip_runtime.h"

using ingot::gpu::HipProperties;
using ingot::gpu::HipRuntime;

// A type as hip_runtime.h spells it.
template <class T>
struct Plain {
  static_assert(!std::is_enum_v<T> || sizeof(T) == sizeof(int));
  using Type = std::conditional_t<std::is_enum_v<T>, int, T>;
};
template <class T>
requires std::is_class_v<T> || std::is_void_v<T>
struct Plain<T> {
  using Type = std::conditional_t<std::is_const_v<T>, const void, void>;
};
template <class T>
struct Plain<T*> {
  using Type = typename Plain<T>::Type*;
};

template <class Result, class... Parameters>
auto plain(Result (*)(Parameters...)) ->
    typename Plain<Result>::Type (*)(typename Plain<Parameters>::Type...);

#define CHECK(name, ...) static_assert(std::is_same_v<decltype(plain(&::name)), decltype(HipRuntime::name)>);
INGOT_HIP_FUNCTIONS(CHECK)
CHECK(hipGetErrorString)
#undef CHECK

#define CHECK(ours, theirs, value) static_assert(HipRuntime::ours == static_cast<int>(theirs));
INGOT_HIP_CONSTANTS(CHECK)
#undef CHECK

#define CHECK(ours, theirs)                                                                \
  static_assert(offsetof(HipProperties, ours) == offsetof(hipDeviceProp_tR0600, theirs) && \
                sizeof(HipProperties::ours) == sizeof(hipDeviceProp_tR0600::theirs));
CHECK(name, name)
CHECK(bytes, totalGlobalMem)
CHECK(compute_units, multiProcessorCount)
CHECK(architecture, gcnArchName)
static_assert(sizeof(HipProperties) == sizeof(hipDeviceProp_tR0600) && hipSuccess == 0);
