// The widths of wgmma that only attention uses. They stand apart because each takes NVRTC time to read.
#pragma once

#include "arch/sm90_wgmma_held.cuh"

namespace ingot {

// clang-format off
INGOT_WGMMA(16, 8, 9, 10, 11)
INGOT_WGMMA(48, 24, 25, 26, 27)
INGOT_WGMMA(80, 40, 41, 42, 43)
INGOT_WGMMA(112, 56, 57, 58, 59)
// clang-format on

}  // namespace ingot
