// wgmma on 8-bit operands, with 32 along k. Neither can be transposed. Sums of f8 keep about 14 bits.
#pragma once

#include "arch/sm90_wgmma.cuh"

namespace ingot {

// clang-format off
#define INGOT_WGMMA_NARROW(n, flag, ib, ia)                                                            \
  template <class Narrow, bool kTransposeB = false>                                                    \
  INGOT_DEVICE void narrow_wgmma(typename Accumulator<Narrow>::Type (&d)[(n) / 2], u64 a, u64 b,       \
                                 bool accumulate) {                                                    \
    if constexpr (is_same<Narrow, f8>) {                                                               \
      INGOT_ISSUE(n, "k32.f32.e4m3.e4m3", flag, "%" #ia ", %" #ib ", p, 1, 1", "l"(a));                \
    } else {                                                                                           \
      INGOT_ISSUE_WITH("+r", n, "k32.s32.s8.s8", flag, "%" #ia ", %" #ib ", p", "l"(a));               \
    }                                                                                                  \
  }

INGOT_WGMMA_NARROW(32, 16, 17, 19)
INGOT_WGMMA_NARROW(64, 32, 33, 35)
INGOT_WGMMA_NARROW(96, 48, 49, 51)
INGOT_WGMMA_NARROW(128, 64, 65, 67)
INGOT_WGMMA_NARROW(160, 80, 81, 83)
INGOT_WGMMA_NARROW(192, 96, 97, 99)
INGOT_WGMMA_NARROW(256, 128, 129, 131)
// clang-format on

}  // namespace ingot
