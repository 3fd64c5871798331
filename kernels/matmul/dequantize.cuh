// Weights in 8 or 4 bits as floats, for kernels/map/map.cuh. The primitive Dequantize has their layout.
#pragma once

#include "map/map.cuh"

namespace ingot {

template <int kLanes, int kGroup, class Problem, class Index>
INGOT_DEVICE Vec<float, kLanes> dequantize(const Problem& problem, Index row, Index column) {
  if constexpr (sizeof(problem.elements(0, 0).lane[0]) == 1) {
    const auto elements = problem.elements(row, column);
    const float scale = problem.scales(row, column / kGroup).lane[0];
    return each_lane<kLanes>([&](int i) { return widen(elements.lane[i]) * scale; });
  } else {
    const u32 word = problem.elements(row, column / 8).lane[0];
    const auto pair = problem.scales(row, column / kGroup * 2);
    return each_lane<kLanes>([&](int i) {
      const u32 place = (column + i) % 8, nibble = word >> (place % 2 * 16 + place / 2 * 4) & 15;
      return (static_cast<float>(nibble) - widen(pair.lane[1])) * widen(pair.lane[0]);
    });
  }
}

}  // namespace ingot
