#pragma once

#include <array>

#include "gpu/device.h"

namespace ingot::gpu {

// A plan::TensorMap with every size known. Axes past the rank have size 1.
struct TensorMapShape {
  static constexpr int kMaxRank = 5;
  Address base = 0;
  std::array<uint64_t, kMaxRank> sizes{1, 1, 1, 1, 1};
  std::array<uint64_t, kMaxRank - 1> strides{};
  std::array<uint16_t, kMaxRank> box{1, 1, 1, 1, 1};
  std::array<int8_t, 2> lower{}, upper{}, traversal{1, 1};
  uint8_t rank = 0, element_bytes = 0, swizzle = 0;
  bool im2col = false;

  // From the base to the end of the last element.
  uint64_t span_bytes() const;
};

// Enforces the limits that the driver documents, which itself would only say "invalid argument".
TensorMapShape resolve(const plan::TensorMap& map, Address base, const SymbolValues& symbols);

}  // namespace ingot::gpu
