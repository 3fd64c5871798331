// Warpgroup matrix multiplication. PTX names every accumulator register, hence a macro for each width.
#pragma once

#include "arch/device.cuh"

namespace ingot {

// Orders earlier register accesses before the multiplications that follow.
INGOT_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INGOT_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
INGOT_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler does not know that wgmma is asynchronous: this keeps uses of `values` on their side of a wait.
template <int kCount>
INGOT_DEVICE void pin_registers(float (&values)[kCount]) {
  INGOT_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kCount>
INGOT_DEVICE void pin_registers(i32 (&values)[kCount]) {
  INGOT_UNROLL
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// d[64, n] = a[64, 16] b[n, 16]' + (accumulate ? d : 0), where n is twice the length of d. `a` and `b` are
// shared-memory descriptors, k-major unless kTransposeB. Floats count as tf32, with 8 along k, and
// cannot be transposed.

// clang-format off
#define INGOT_BIND(c, i) c(d[i]), c(d[(i) + 1]), c(d[(i) + 2]), c(d[(i) + 3]), \
                         c(d[(i) + 4]), c(d[(i) + 5]), c(d[(i) + 6]), c(d[(i) + 7])
#define INGOT_REGISTERS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define INGOT_REGISTERS_32 INGOT_REGISTERS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define INGOT_REGISTERS_48 INGOT_REGISTERS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define INGOT_REGISTERS_64 INGOT_REGISTERS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define INGOT_REGISTERS_80 INGOT_REGISTERS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define INGOT_REGISTERS_96 INGOT_REGISTERS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define INGOT_REGISTERS_112 INGOT_REGISTERS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define INGOT_REGISTERS_128 INGOT_REGISTERS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define INGOT_REGISTERS_144 INGOT_REGISTERS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define INGOT_REGISTERS_160 INGOT_REGISTERS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define INGOT_REGISTERS_176 INGOT_REGISTERS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define INGOT_REGISTERS_192 INGOT_REGISTERS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define INGOT_REGISTERS_208 INGOT_REGISTERS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define INGOT_REGISTERS_224 INGOT_REGISTERS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define INGOT_REGISTERS_240 INGOT_REGISTERS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define INGOT_REGISTERS_256 INGOT_REGISTERS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define INGOT_BIND_16(c) INGOT_BIND(c, 0)
#define INGOT_BIND_32(c) INGOT_BIND_16(c), INGOT_BIND(c, 8)
#define INGOT_BIND_48(c) INGOT_BIND_32(c), INGOT_BIND(c, 16)
#define INGOT_BIND_64(c) INGOT_BIND_48(c), INGOT_BIND(c, 24)
#define INGOT_BIND_80(c) INGOT_BIND_64(c), INGOT_BIND(c, 32)
#define INGOT_BIND_96(c) INGOT_BIND_80(c), INGOT_BIND(c, 40)
#define INGOT_BIND_112(c) INGOT_BIND_96(c), INGOT_BIND(c, 48)
#define INGOT_BIND_128(c) INGOT_BIND_112(c), INGOT_BIND(c, 56)
#define INGOT_BIND_144(c) INGOT_BIND_128(c), INGOT_BIND(c, 64)
#define INGOT_BIND_160(c) INGOT_BIND_144(c), INGOT_BIND(c, 72)
#define INGOT_BIND_176(c) INGOT_BIND_160(c), INGOT_BIND(c, 80)
#define INGOT_BIND_192(c) INGOT_BIND_176(c), INGOT_BIND(c, 88)
#define INGOT_BIND_208(c) INGOT_BIND_192(c), INGOT_BIND(c, 96)
#define INGOT_BIND_224(c) INGOT_BIND_208(c), INGOT_BIND(c, 104)
#define INGOT_BIND_240(c) INGOT_BIND_224(c), INGOT_BIND(c, 112)
#define INGOT_BIND_256(c) INGOT_BIND_240(c), INGOT_BIND(c, 120)

#define INGOT_ISSUE_WITH(c, n, types, flag, operands, ...)                            \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %" #flag ", 0;"                         \
               "wgmma.mma_async.sync.aligned.m64n" #n types                           \
               " {" INGOT_REGISTERS_##n "}, " operands ";}"                           \
               : INGOT_BIND_##n(c)                                                    \
               : "r"(int{accumulate}), "l"(b), "n"(int{kTransposeB}), __VA_ARGS__)
#define INGOT_ISSUE(...) INGOT_ISSUE_WITH("+f", __VA_ARGS__)

#define INGOT_ISSUE_TYPED(n, ...)                                                     \
  if constexpr (is_same<Half, f16>) {                                                 \
    INGOT_ISSUE(n, "k16.f32.f16.f16", __VA_ARGS__);                                   \
  } else {                                                                            \
    INGOT_ISSUE(n, "k16.f32.bf16.bf16", __VA_ARGS__);                                 \
  }

// After n come the numbers of the operands that follow the accumulators.
#define INGOT_WGMMA(n, flag, ib, transpose, ia)                                       \
  template <class Half, bool kTransposeB>                                             \
  INGOT_DEVICE void wgmma(float (&d)[(n) / 2], u64 a, u64 b, bool accumulate) {       \
    if constexpr (is_same<Half, float>) {                                             \
      INGOT_ISSUE(n, "k8.f32.tf32.tf32", flag, "%" #ia ", %" #ib ", p, 1, 1", "l"(a)); \
    } else {                                                                          \
      INGOT_ISSUE_TYPED(n, flag, "%" #ia ", %" #ib ", p, 1, 1, 0, %" #transpose, "l"(a)) \
    }                                                                                 \
  }

INGOT_WGMMA(32, 16, 17, 18, 19)
INGOT_WGMMA(64, 32, 33, 34, 35)
INGOT_WGMMA(96, 48, 49, 50, 51)
INGOT_WGMMA(128, 64, 65, 66, 67)
INGOT_WGMMA(160, 80, 81, 82, 83)
INGOT_WGMMA(192, 96, 97, 98, 99)
INGOT_WGMMA(256, 128, 129, 130, 131)
// clang-format on

}  // namespace ingot
