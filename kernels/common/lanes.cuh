// How the lanes that share a tensor core hold the sums of 16 rows.
#pragma once

#include "common/scalar.cuh"

namespace ingot {

// Four lanes share a row, and take turns with runs of kRun columns. A lane's sums go by run, then by its
// rows.
template <int kWidth, int kRun>
struct SumLayout {
  static constexpr int width = kWidth, run = kRun;
  static constexpr int rows = 64 / kWidth;  // of a lane, 8 apart
  static constexpr int held = 4 * rows;     // of each 16 columns

  static INGOT_DEVICE constexpr int row_of(int i) { return i / kRun % rows; }
  static INGOT_DEVICE constexpr int column_of(int i) { return i / (kRun * rows) * (4 * kRun) + i % kRun; }
  // The place of the lane's j-th sum in one of its rows.
  static INGOT_DEVICE constexpr int index(int row, int j) {
    return (j / kRun * rows + row) * kRun + j % kRun;
  }
};

// For mma and wgmma.
struct WarpLanes : SumLayout<32, 2> {
  static INGOT_DEVICE u32 first_row() { return thread_index() % 32 / 4; }
  static INGOT_DEVICE u32 first_column() { return thread_index() % 32 % 4 * 2; }
  // Of another of the four that share the row.
  static INGOT_DEVICE float partner(float value, int mask) { return shuffle_xor(value, mask); }
  static INGOT_DEVICE void sync() { sync_warp(); }
};

template <class T>
INGOT_DEVICE T load_shared(u32 offset) {
  return *reinterpret_cast<const T*>(shared_memory() + offset);
}

// How many of the 16 bytes from element `at` on lie before element `end`.
template <class Element, class Index>
INGOT_DEVICE u32 bytes_before(Index at, Index end) {
  return at < end ? static_cast<u32>(smaller<Index>(end - at, 16 / sizeof(Element)) * sizeof(Element)) : 0;
}

}  // namespace ingot
