#pragma once

#include <array>

#include "plan/plan.h"

namespace ingot::gpu {

// A plan::TensorMap with every size known. Axes past the rank have size 1.
struct TensorMapShape {
  static constexpr int kMaxRank = 5;
  uint64_t base = 0;
  std::array<uint64_t, kMaxRank> sizes{1, 1, 1, 1, 1};
  std::array<uint64_t, kMaxRank - 1> strides{};
  std::array<uint16_t, kMaxRank> box{1, 1, 1, 1, 1};
  std::array<int8_t, kMaxRank - 2> lower{}, upper{}, traversal{1, 1, 1};
  uint8_t rank = 0, element_bytes = 0, swizzle = 0;
  bool im2col = false, rounds_to_tf32 = false;
  DType dtype = DType::F16;

  // From the base to the end of the last element.
  uint64_t span_bytes() const;
  bool operator==(const TensorMapShape&) const = default;
};

using EncodedMap = std::array<std::byte, 128>;

// These two enforce the limits that the driver documents, which itself would only say "invalid argument".
TensorMapShape fixed_part_of(const plan::TensorMap& map);  // all but the base, sizes and strides
void check_limits(const TensorMapShape& shape);            // of those three

}  // namespace ingot::gpu
