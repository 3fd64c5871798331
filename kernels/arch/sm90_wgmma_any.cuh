// wgmma whose `a` is four registers, for halves and for 8 bits alike. In 8 bits, a lane's registers hold its
// four of each 16 along k.
#pragma once

#include "arch/sm90_wgmma_held.cuh"

namespace ingot {

// clang-format off
#define INGOT_WGMMA_ANY(n, flag, ib, ...)                                                             \
  template <class Element, bool kTransposeB = false>                                                  \
  INGOT_DEVICE void held_wgmma(typename Accumulator<Element>::Type (&d)[(n) / 2], const u32 (&a)[4],  \
                               u64 b, bool accumulate) {                                              \
    if constexpr (is_same<Element, f8>) {                                                             \
      INGOT_ISSUE(n, "k32.f32.e4m3.e4m3", flag, INGOT_HELD(__VA_ARGS__) #ib ", p, 1, 1",              \
                  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                        \
    } else if constexpr (is_same<Element, q8>) {                                                      \
      INGOT_ISSUE_WITH("+r", n, "k32.s32.s8.s8", flag, INGOT_HELD(__VA_ARGS__) #ib ", p",             \
                       "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                   \
    } else {                                                                                          \
      wgmma<Element, false>(d, a, b, accumulate);                                                     \
    }                                                                                                 \
  }

INGOT_WGMMA_ANY(16, 8, 9, 11, 12, 13, 14)
INGOT_WGMMA_ANY(32, 16, 17, 19, 20, 21, 22)
INGOT_WGMMA_ANY(64, 32, 33, 35, 36, 37, 38)
INGOT_WGMMA_ANY(96, 48, 49, 51, 52, 53, 54)
INGOT_WGMMA_ANY(112, 56, 57, 59, 60, 61, 62)
INGOT_WGMMA_ANY(128, 64, 65, 67, 68, 69, 70)
INGOT_WGMMA_ANY(160, 80, 81, 83, 84, 85, 86)
INGOT_WGMMA_ANY(192, 96, 97, 99, 100, 101, 102)
INGOT_WGMMA_ANY(224, 112, 113, 115, 116, 117, 118)
INGOT_WGMMA_ANY(256, 128, 129, 131, 132, 133, 134)
// clang-format on

}  // namespace ingot
