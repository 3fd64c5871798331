// The emulator's version of kernels/arch/device.cuh, which documents these functions.
#pragma once

#define INGOT_DEVICE inline
#define INGOT_KERNEL(threads, min_blocks)              \
  extern "C" const int emulated_max_threads = threads; \
  extern "C" void
#define INGOT_PARAMS const
#define INGOT_UNROLL
#define INGOT_ROLLED

#include "machine.h"
#include "types.cuh"

// What NVRTC supplies of C's mathematics. <cmath> would take longer to compile than most kernels.
#define INGOT_UNARY(name)                   \
  extern "C" double name(double) noexcept;  \
  extern "C" float name##f(float) noexcept; \
  inline float name(float x) { return name##f(x); }
#define INGOT_BINARY(name)                         \
  extern "C" double name(double, double) noexcept; \
  extern "C" float name##f(float, float) noexcept; \
  inline float name(float x, float y) { return name##f(x, y); }

// clang-format off
INGOT_UNARY(fabs) INGOT_UNARY(floor) INGOT_UNARY(ceil) INGOT_UNARY(rint) INGOT_UNARY(nearbyint) INGOT_UNARY(round)
INGOT_UNARY(trunc) INGOT_UNARY(exp) INGOT_UNARY(exp2) INGOT_UNARY(expm1) INGOT_UNARY(log) INGOT_UNARY(log2)
INGOT_UNARY(log1p) INGOT_UNARY(sqrt) INGOT_UNARY(sin) INGOT_UNARY(cos) INGOT_UNARY(tan) INGOT_UNARY(tanh)
INGOT_UNARY(erf) INGOT_UNARY(erfc) INGOT_UNARY(asin) INGOT_UNARY(acos) INGOT_UNARY(atan) INGOT_UNARY(sinh)
INGOT_UNARY(cosh) INGOT_UNARY(asinh) INGOT_UNARY(acosh) INGOT_UNARY(atanh) INGOT_UNARY(lgamma)
INGOT_BINARY(pow) INGOT_BINARY(fmod) INGOT_BINARY(fmax) INGOT_BINARY(fmin) INGOT_BINARY(copysign) INGOT_BINARY(atan2)
    // clang-format on
    inline double rsqrt(double x) {
  return 1 / sqrt(x);
}
inline float rsqrt(float x) { return 1 / sqrt(x); }

namespace ingot {

using emulator::block_count;
using emulator::block_index;
using emulator::part_index;
using emulator::shared_memory;
using emulator::sync_block;
using emulator::sync_warp;
using emulator::thread_index;
using emulator::wait_for_earlier_kernels;

inline void let_later_kernels_start() {}

template <class T>
T shuffle_xor(T value, int lane_mask) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  emulator::shuffle(&value, sizeof(T), (thread_index() ^ lane_mask) % 32);
  return value;
}

using emulator::ballot;
inline u32 count_bits(u32 word) { return __builtin_popcount(word); }

inline u32 warp_uniform(u32 value) {
  emulator::shuffle(&value, sizeof(value), 0);
  return value;
}

template <class T>
T load_global(const T* address) {
  T value;
  emulator::load_global(&value, address, sizeof(T), alignof(T));
  return value;
}

template <class T>
void store_global(T* address, const T& value) {
  emulator::store_global(address, &value, sizeof(T), alignof(T));
}

inline float to_float(f16 value) { return emulator::from_f16(value.bits); }
inline float to_float(bf16 value) { return emulator::from_bf16(value.bits); }

template <class Half>
Half to_half(float value) {
  return {is_same<Half, f16> ? emulator::to_f16(value) : emulator::to_bf16(value)};
}

template <class Half>
u32 pack_halves(float low, float high) {
  return u32{to_half<Half>(high).bits} << 16 | to_half<Half>(low).bits;
}

inline float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }

// A stored file brings its own types.cuh, which may lack these.
struct f8;
struct q8;

namespace emulator {
inline float flush(float x) { return fabs(x) < 0x1p-126F ? copysign(0.0F, x) : x; }

// On tensor cores.
template <class Element>
constexpr Operands operands_of = is_same<Element, f16>    ? Operands::F16
                                 : is_same<Element, bf16> ? Operands::BF16
                                 : is_same<Element, f8>   ? Operands::F8
                                 : is_same<Element, q8>   ? Operands::Q8
                                                          : Operands::TF32;
}  // namespace emulator

inline float fast_exp2(float x) { return emulator::flush(exp2(x)); }
inline float fast_reciprocal(float x) { return emulator::flush(1 / emulator::flush(x)); }

inline float maximum(float a, float b) { return a != a || b != b ? a + b : fmax(a, b); }
inline float minimum(float a, float b) { return a != a || b != b ? a + b : fmin(a, b); }

}  // namespace ingot
