// A softmax over scores that come a tile at a time, in the layout of the tensor cores' results.
#pragma once

#include "attention/sequence.cuh"
#include "common/lanes.cuh"

namespace ingot {

// Where a thread has one row, the scores may lie in other runs than `Lanes` says.
template <class Config, class Lanes = WarpLanes>
struct RunningSoftmax {
  static constexpr float kLog2E = 1.44269504F;
  static constexpr int kRows = Lanes::rows, kScores = Config::tile_keys / 4, kSums = Config::value_size / 4;
  float top[2] = {-infinity(), -infinity()}, total[2] = {};

  // Turns scores into weights, and brings the sums so far to the same scale.
  INGOT_DEVICE void update(float (&scores)[kRows * kScores], float (&sums)[kRows * kSums]) {
    // A score function scales scores itself, and may leave them so low that scaling before subtracting
    // overflows.
    constexpr float kScale = Config::has_score ? kLog2E : Config::scale * kLog2E;
    INGOT_UNROLL
    for (int row = 0; row < kRows; ++row) {
      float most = top[row];
      INGOT_UNROLL
      for (int j = 0; j < kScores; j += 2)
        most = fmax(most, fmax(scores[Lanes::index(row, j)], scores[Lanes::index(row, j + 1)]));
      most = fmax(most, Lanes::partner(most, 1));
      most = fmax(most, Lanes::partner(most, 2));
      const float origin = most == -infinity() ? 0 : most, scaled_origin = origin * kScale;
      const float decay = fast_exp2((top[row] - origin) * kScale);
      top[row] = most;
      total[row] *= decay;
      INGOT_UNROLL
      for (int j = 0; j < kScores; ++j) {
        float& score = scores[Lanes::index(row, j)];
        score = fast_exp2(Config::has_score ? (score - origin) * kScale : score * kScale - scaled_origin);
        total[row] += score;
        score = without_nan<Config>(score);
      }
      INGOT_UNROLL
      for (int j = 0; j < kSums; ++j) sums[Lanes::index(row, j)] *= without_nan<Config>(decay);
    }
  }

  INGOT_DEVICE float row_total(int row) const {
    const float half = total[row] + Lanes::partner(total[row], 2);
    return half + Lanes::partner(half, 1);
  }

  // `empty` serves where there are no weights.
  INGOT_DEVICE float normalizer(int row, float empty) const {
    const float sum = row_total(row);
    return sum == 0 ? empty : without_nan<Config>(fast_reciprocal(sum));
  }
};

}  // namespace ingot
