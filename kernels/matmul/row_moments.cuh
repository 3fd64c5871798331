// The statistics of a folded norm. The kernel that writes a row stores the mean and the centred squares of
// each part of it, and these are merged where they are used.
#pragma once

#include "common/reducers.cuh"

namespace ingot {

constexpr int kPartWidth = 32;
constexpr float kMostOffset = 64;  // a row is offset if its squared mean is more than so many variances

// Four neighbouring lanes take one row, and each every fourth part.
template <int kParts>
struct RowParts {
  Vec<float, 2> parts[blocks_of(kParts, 4)];

  template <class Problem>
  INGOT_DEVICE void load(const Problem& problem, typename Problem::Index row) {
    INGOT_UNROLL
    for (u32 i = 0; i < kParts; i += 4)
      parts[i / 4] = problem.moments(smaller<u32>(i + thread_index() % 4, kParts - 1), row, 0);
  }
};

// What one of those lanes knows of its row.
template <int kParts>
struct RowShare {
  float origin = 0, sum = 0, squares = 0;  // measured from the origin, so that a large mean costs no digits
  float excess = 0;                        // if the row is offset, it is positive in at least one lane

  RowShare() = default;
  // All of it follows from the shuffles, or the compiler would move it up to the loads, and wait for them.
  INGOT_DEVICE explicit RowShare(const RowParts<kParts>& row)
      : origin(combine_threads<Sum<float>, 4>(row.parts[0].lane[0] * 0.25F)) {
    INGOT_UNROLL
    for (u32 i = 0; i < kParts; i += 4) {
      if (i + 4 > kParts && i + thread_index() % 4 >= kParts) continue;
      const float distance = row.parts[i / 4].lane[0] - origin, mean = origin + distance;
      const float own_squares = row.parts[i / 4].lane[1];
      sum += distance;
      squares = squares + distance * distance + own_squares * (1.0F / kPartWidth);
      excess = excess + mean * mean - own_squares * (kMostOffset / kPartWidth);
    }
  }

  // The row's mean and variance. The whole warp calls it.
  INGOT_DEVICE Vec<float, 2> merged() const {
    const float mean = combine_threads<Sum<float>, 4>(sum) * (1.0F / kParts);
    const float variance = combine_threads<Sum<float>, 4>(squares) * (1.0F / kParts) - mean * mean;
    return {origin + mean, maximum(variance, 0.0F)};
  }
};

}  // namespace ingot
