// Tensor cores give a lane two of every eight columns. A kernel that lays out its own weights permutes the
// filters within runs of 4 * kOwn, so that a lane's sums are kOwn neighbours, and its accesses are vectors.
#pragma once

#include "common/scalar.cuh"

namespace ingot {

template <int kOwn>
struct OwnedFilters {
  // The filter that belongs in this column.
  static INGOT_DEVICE u32 in_column(u32 column) {
    return column / (4 * kOwn) * 4 * kOwn + column % 8 / 2 * kOwn + column % (4 * kOwn) / 8 * 2 + column % 2;
  }

  // `own` counts the lane's filters.
  static INGOT_DEVICE u32 of_lane(int own) {
    return own / kOwn * 4 * kOwn + thread_index() % 4 * kOwn + own % kOwn;
  }

  // From that filter on, in the lane's first or second row.
  template <int kLanes, class Sum>
  static INGOT_DEVICE Vec<float, kLanes> sums_of(const Sum* sums, int own, int row) {
    return each_lane<kLanes>(
        [&](int i) { return static_cast<float>(sums[(own + i) / 2 * 4 + row * 2 + (own + i) % 2]); });
  }
};

}  // namespace ingot
