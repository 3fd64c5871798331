// The forms of wgmma whose `a` is four registers. They stand apart because each takes NVRTC time to read.
#pragma once

#include "arch/sm90_wgmma.cuh"

namespace ingot {

// clang-format off
#define INGOT_HELD(a0, a1, a2, a3) "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %"
#define INGOT_WGMMA_HELD(n, flag, ib, transpose, ...)                                                 \
  template <class Half, bool kTransposeB>                                                             \
  INGOT_DEVICE void wgmma(float (&d)[(n) / 2], const u32 (&a)[4], u64 b, bool accumulate) {           \
    if constexpr (is_same<Half, float>) {                                                             \
      INGOT_ISSUE(n, "k8.f32.tf32.tf32", flag, INGOT_HELD(__VA_ARGS__) #ib ", p, 1, 1",               \
                  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                        \
    } else {                                                                                          \
      INGOT_ISSUE_TYPED(n, flag, INGOT_HELD(__VA_ARGS__) #ib ", p, 1, 1, %" #transpose,               \
                        "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]))                                   \
    }                                                                                                 \
  }

INGOT_WGMMA_HELD(16, 8, 9, 10, 11, 12, 13, 14)
INGOT_WGMMA_HELD(32, 16, 17, 18, 19, 20, 21, 22)
INGOT_WGMMA_HELD(48, 24, 25, 26, 27, 28, 29, 30)
INGOT_WGMMA_HELD(64, 32, 33, 34, 35, 36, 37, 38)
INGOT_WGMMA_HELD(80, 40, 41, 42, 43, 44, 45, 46)
INGOT_WGMMA_HELD(96, 48, 49, 50, 51, 52, 53, 54)
INGOT_WGMMA_HELD(112, 56, 57, 58, 59, 60, 61, 62)
INGOT_WGMMA_HELD(128, 64, 65, 66, 67, 68, 69, 70)
INGOT_WGMMA_HELD(144, 72, 73, 74, 75, 76, 77, 78)
INGOT_WGMMA_HELD(160, 80, 81, 82, 83, 84, 85, 86)
INGOT_WGMMA_HELD(176, 88, 89, 90, 91, 92, 93, 94)
INGOT_WGMMA_HELD(192, 96, 97, 98, 99, 100, 101, 102)
INGOT_WGMMA_HELD(208, 104, 105, 106, 107, 108, 109, 110)
INGOT_WGMMA_HELD(224, 112, 113, 114, 115, 116, 117, 118)
INGOT_WGMMA_HELD(240, 120, 121, 122, 123, 124, 125, 126)
INGOT_WGMMA_HELD(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace ingot
