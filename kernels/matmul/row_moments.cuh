// The statistics of a folded norm. The kernel that writes a row stores the mean and the centred squares of
// each part of it, and these are merged where they are used.
#pragma once

#include "common/reducers.cuh"

namespace ingot {

constexpr int kPartWidth = 32;

// The row's mean and variance. Four neighbouring lanes take one row, and the whole warp calls it.
template <int kParts, class Problem>
INGOT_DEVICE Vec<float, 2> merge_row_parts(const Problem& problem, typename Problem::Index row) {
  // Measured from the first part, so that a large mean costs no digits.
  const float origin = problem.moments(0, row, 0).lane[0];
  const u32 first = thread_index() % 4;
  float sum = 0, squares = 0;
  INGOT_UNROLL
  for (u32 i = 0; i < kParts; i += 4) {
    const Vec<float, 2> part = problem.moments(smaller<u32>(i + first, kParts - 1), row, 0);
    const float distance = part.lane[0] - origin;
    if (i + first < kParts)
      sum += distance, squares += part.lane[1] * (1.0F / kPartWidth) + distance * distance;
  }
  const float mean = combine_threads<Sum<float>, 4>(sum) * (1.0F / kParts);
  const float variance = combine_threads<Sum<float>, 4>(squares) * (1.0F / kParts) - mean * mean;
  return {origin + mean, maximum(variance, 0.0F)};
}

}  // namespace ingot
