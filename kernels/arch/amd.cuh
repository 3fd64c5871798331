// arch/nvidia.cuh, which documents these functions, for AMD's GPUs. It needs no header or library of ROCm's.
// A wave has 64 lanes, and each half of it serves as a warp.
#pragma once

// Rendered structs do not mark their functions.
#pragma clang force_cuda_host_device begin

#define INGOT_DEVICE inline __attribute__((always_inline))
// A compute unit has four SIMDs, so 256 threads are one wave on each.
#define INGOT_KERNEL(threads, min_blocks)                                    \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, threads), \
                            amdgpu_waves_per_eu(((threads) * (min_blocks) + 255) / 256))) void
#define INGOT_PARAMS const
#define INGOT_UNROLL _Pragma("unroll")
#define INGOT_ROLLED _Pragma("unroll 1")

#include "arch/math.cuh"
#include "arch/types.cuh"

extern __attribute__((shared, aligned(16))) char ingot_shared_memory[];

namespace ingot {

// By name, so that they hide those of hipRTC.
using math::atan, math::atan2, math::sinh, math::cosh, math::tanh, math::asinh, math::acosh, math::atanh;
using math::erf, math::erfc, math::lgamma, math::sin, math::cos, math::tan, math::asin, math::acos;
using math::exp, math::exp2, math::expm1, math::log, math::log2, math::log1p;
using math::fabs, math::floor, math::ceil, math::rint, math::nearbyint, math::round, math::trunc;
using math::sqrt, math::rsqrt, math::fmax, math::fmin, math::copysign, math::fmod, math::pow;

// Clang returns a struct of one bool as a bit, and then keeps it in scratch memory.
template <>
struct Vec<bool, 1> {
  union {
    bool lane[1];
    u8 byte;
  };
};

INGOT_DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
INGOT_DEVICE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }
INGOT_DEVICE u32 block_count() {
  return __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x();
}
INGOT_DEVICE u32 part_index() { return __builtin_amdgcn_workgroup_id_y(); }

INGOT_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// The lanes are in step already. This keeps the compiler from moving their accesses.
INGOT_DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

template <class T>
INGOT_DEVICE T value_in_lane(T value, u32 lane) {
  auto words = __builtin_bit_cast(Vec<int, sizeof(T) / 4>, value);
  INGOT_UNROLL
  for (int& word : words.lane) word = __builtin_amdgcn_ds_bpermute(static_cast<int>(lane * 4), word);
  return __builtin_bit_cast(T, words);
}

template <class T>
INGOT_DEVICE T shuffle_xor(T value, int lane_mask) {
  return value_in_lane(value, (thread_index() ^ lane_mask) % 64);
}

INGOT_DEVICE u32 ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote) >> (thread_index() & 32); }
INGOT_DEVICE u32 count_bits(u32 word) { return __builtin_popcount(word); }

// Not readfirstlane: the wave's other warp may have another value.
INGOT_DEVICE u32 warp_uniform(u32 value) { return value_in_lane(value, thread_index() & 32); }

INGOT_DEVICE char* shared_memory() { return ingot_shared_memory; }

template <class T>
INGOT_DEVICE T load_global(const T* address) {
  return *address;
}

template <class T>
INGOT_DEVICE void store_global(T* address, const T& value) {
  *address = value;
}

INGOT_DEVICE void wait_for_earlier_kernels() {}
INGOT_DEVICE void let_later_kernels_start() {}

INGOT_DEVICE float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
INGOT_DEVICE float to_float(f16 value) { return __builtin_bit_cast(_Float16, value.bits); }
INGOT_DEVICE float to_float(bf16 value) { return float_from_bits(u32{value.bits} << 16); }

template <class Half>
INGOT_DEVICE Half to_half(float value) {
  if constexpr (is_same<Half, f16>) {
    return __builtin_bit_cast(f16, static_cast<_Float16>(value));
  } else {
    return math::round_to_bf16(value);
  }
}

// v_cvt_pkrtz_f16_f32 would do both at once, but it truncates.
template <class Half>
INGOT_DEVICE u32 pack_halves(float low, float high) {
  return u32{to_half<Half>(high).bits} << 16 | to_half<Half>(low).bits;
}

INGOT_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
INGOT_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

INGOT_DEVICE float maximum(float a, float b) { return __builtin_isunordered(a, b) ? a + b : fmax(a, b); }
INGOT_DEVICE float minimum(float a, float b) { return __builtin_isunordered(a, b) ? a + b : fmin(a, b); }

}  // namespace ingot
