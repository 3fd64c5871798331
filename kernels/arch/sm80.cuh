// Ampere's copies and tensor cores, which every later GPU has too. Addresses of type u32 lie in the block's
// own shared memory.
#pragma once

#include "arch/device.cuh"

namespace ingot {

INGOT_DEVICE u32 shared_address(const void* pointer) {
  return static_cast<u32>(__cvta_generic_to_shared(pointer));
}

// Fills 16 bytes: the first `bytes` from global memory, the rest with zeros. With 0, `from` is not read.
INGOT_DEVICE void copy_async(u32 to, const void* from, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
}

INGOT_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest kPending groups.
template <int kPending>
INGOT_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8x8 matrices of halves. Lane l gives the address of row l % 8 of matrix l / 8.
INGOT_DEVICE void load_matrices(u32 (&values)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(values[0]), "=r"(values[1]), "=r"(values[2]), "=r"(values[3])
               : "r"(row)
               : "memory");
}

INGOT_DEVICE void load_matrices_transposed(u32 (&values)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(values[0]), "=r"(values[1]), "=r"(values[2]), "=r"(values[3])
               : "r"(row)
               : "memory");
}

// Rounds to the nearest number with ten bits of fraction, ties away from zero.
INGOT_DEVICE u32 to_tf32(float value) {
  u32 result;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(result) : "f"(value));
  return result;
}

#define INGOT_MMA(form)                                                               \
  asm volatile("mma.sync.aligned." form                                               \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// d[16, 8] += a[16, k] b[8, k]', where k elements make 32 bytes. d has four floats. A float Element is tf32.
// For q8, those floats hold the bits of integers.
template <class Element>
INGOT_DEVICE void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (is_same<Element, f16>) {
    INGOT_MMA("m16n8k16.row.col.f32.f16.f16");
  } else if constexpr (is_same<Element, bf16>) {
    INGOT_MMA("m16n8k16.row.col.f32.bf16.bf16");
  } else if constexpr (is_same<Element, q8>) {
    i32 sums[4];
    INGOT_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] = __float_as_int(d[i]);
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    INGOT_UNROLL
    for (int i = 0; i < 4; ++i) d[i] = __int_as_float(sums[i]);
  } else {
    static_assert(is_same<Element, float>);
    INGOT_MMA("m16n8k8.row.col.f32.tf32.tf32");
  }
}

}  // namespace ingot
