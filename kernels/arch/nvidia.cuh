// What every kernel needs from an NVIDIA GPU. It includes no CUDA header, so NVRTC alone compiles it.
#pragma once

#define INGOT_DEVICE __device__ __forceinline__
#define INGOT_KERNEL(threads, min_blocks) extern "C" __global__ void __launch_bounds__(threads, min_blocks)
#define INGOT_PARAMS const __grid_constant__
#define INGOT_UNROLL _Pragma("unroll")
#define INGOT_ROLLED _Pragma("unroll 1")

#include "arch/types.cuh"

namespace ingot {

INGOT_DEVICE u32 thread_index() { return threadIdx.x; }
INGOT_DEVICE u32 block_index() { return blockIdx.x; }
INGOT_DEVICE u32 block_count() { return gridDim.x; }
INGOT_DEVICE u32 part_index() { return blockIdx.y; }  // in a grouped launch

INGOT_DEVICE void sync_block() { __syncthreads(); }
INGOT_DEVICE void sync_warp() { __syncwarp(); }

// The whole warp takes part. T has 4 or 8 bytes.
template <class T>
INGOT_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(0xffffffffU, value, lane_mask);
}

// A bit for each lane of the warp, all of which take part.
INGOT_DEVICE u32 ballot(bool vote) { return __ballot_sync(0xffffffffU, vote); }
INGOT_DEVICE u32 count_bits(u32 word) { return __popc(word); }

// Lane 0's value. It also tells the compiler that the value is the same across the warp.
INGOT_DEVICE u32 warp_uniform(u32 value) { return __shfl_sync(0xffffffffU, value, 0); }

// The block's dynamic shared memory, aligned to 1024 bytes.
INGOT_DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}

// Every access to global memory goes through these two, where the emulator can check it. Loads are not
// marked read-only, which would let the compiler move them above wait_for_earlier_kernels.
template <class T>
INGOT_DEVICE T load_global(const T* address) {
  return *address;
}

template <class T>
INGOT_DEVICE void store_global(T* address, const T& value) {
  *address = value;
}

// Dependent launch. Every block with work must wait, and until then may read only weights and write nothing.
#if __CUDA_ARCH__ >= 900
INGOT_DEVICE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INGOT_DEVICE void let_later_kernels_start() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
INGOT_DEVICE void wait_for_earlier_kernels() {}
INGOT_DEVICE void let_later_kernels_start() {}
#endif

INGOT_DEVICE float to_float(f16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

INGOT_DEVICE float to_float(bf16 value) { return __uint_as_float(u32{value.bits} << 16); }

// Rounds to the nearest f16 or bf16.
template <class Half>
INGOT_DEVICE Half to_half(float value) {
  Half result;
  if constexpr (is_same<Half, f16>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  } else {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
  }
  return result;
}

template <class Half>
INGOT_DEVICE u32 pack_halves(float low, float high) {
  u32 result;
  if constexpr (is_same<Half, f16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  }
  return result;
}

INGOT_DEVICE float float_from_bits(u32 bits) { return __uint_as_float(bits); }

// These two are within 2 ulp, and flush subnormal numbers to zero.
INGOT_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

INGOT_DEVICE float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Unlike fmaxf and fminf, these propagate NaN.
INGOT_DEVICE float maximum(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

INGOT_DEVICE float minimum(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// The compiler also supplies C's math functions, overloaded for float and double, and rsqrt.

}  // namespace ingot
