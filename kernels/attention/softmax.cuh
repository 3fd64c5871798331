// A softmax over scores that come a tile at a time, in the layout of the tensor cores' results.
#pragma once

#include "reducers.cuh"

namespace ingot {

// A thread holds parts of two rows, 8 apart: element i of a tile lies in row i / 2 % 2.
template <class Config>
struct RunningSoftmax {
  static constexpr float kLog2E = 1.44269504F;
  float top[2] = {-infinity(), -infinity()}, total[2] = {};

  // Turns scores into weights, and brings the sums so far to the same scale.
  INGOT_DEVICE void update(float (&scores)[Config::tile_keys / 2], float (&sums)[Config::value_size / 2]) {
    // A score function scales scores itself, and may leave them so low that scaling before subtracting
    // overflows.
    constexpr float kScale = Config::has_score ? kLog2E : Config::scale * kLog2E;
    INGOT_UNROLL
    for (int row = 0; row < 2; ++row) {
      float most = top[row];
      INGOT_UNROLL
      for (int i = row * 2; i < Config::tile_keys / 2; i += 4)
        most = fmax(most, fmax(scores[i], scores[i + 1]));
      most = fmax(most, shuffle_xor(most, 1));
      most = fmax(most, shuffle_xor(most, 2));
      const float origin = most == -infinity() ? 0 : most, scaled_origin = origin * kScale;
      const float decay = fast_exp2((top[row] - origin) * kScale);
      top[row] = most;
      total[row] *= decay;
      INGOT_UNROLL
      for (int j = 0; j < Config::tile_keys / 4; ++j) {
        float& score = scores[j / 2 * 4 + row * 2 + j % 2];
        score = fast_exp2(Config::has_score ? (score - origin) * kScale : score * kScale - scaled_origin);
        total[row] += score;
      }
      INGOT_UNROLL
      for (int i = row * 2; i < Config::value_size / 2; i += 4) sums[i] *= decay, sums[i + 1] *= decay;
    }
  }

  INGOT_DEVICE float row_total(int row) const { return combine_threads<Sum<float>, 4>(total[row]); }

  INGOT_DEVICE float normalizer(int row) const {
    const float sum = row_total(row);
    return sum == 0 ? 0 : fast_reciprocal(sum);
  }
};

}  // namespace ingot
