// What the tensor-core attention kernels share. Each warp owns 16 queries, and holds their scores and sums in
// the layout of the tensor cores' results.
#pragma once

#include "reducers.cuh"

namespace ingot {

// The queries of this block, and the keys that they see.
template <class Config, int kQueries>
struct QueryBlock {
  u32 batch, head, first_query, tiles;

  template <class Problem>
  INGOT_DEVICE explicit QueryBlock(const Problem& problem) {
    const u32 blocks = blocks_of<u32>(problem.queries(), kQueries), heads = problem.heads();
    // Later queries go first: under a causal mask they take longest.
    first_query = (blocks - 1 - block_index() % blocks) * kQueries;
    head = block_index() / blocks % heads;
    batch = block_index() / blocks / heads;
    const u32 keys = Config::causal ? smaller<u32>(problem.keys(), first_query + kQueries) : problem.keys();
    tiles = blocks_of<u32>(keys, Config::tile_keys);
  }

  // Adds the bias, and hides the keys past the end or past the diagonal.
  template <class Problem>
  INGOT_DEVICE void mask(const Problem& problem, float (&scores)[Config::tile_keys / 2], u32 tile,
                         bool is_last) const {
    const u32 warp_query = first_query + thread_index() / 32 * 16, lane = thread_index() % 32;
    const u32 last_query = problem.queries() - 1, last_key = problem.keys() - 1;
    const auto apply = [&](auto at_edge) {
      INGOT_UNROLL
      for (int i = 0; i < Config::tile_keys / 2; ++i) {
        const u32 query = smaller(warp_query + lane / 4 + i / 2 % 2 * 8, last_query);
        const u32 key = tile * Config::tile_keys + lane % 4 * 2 + (i / 4 * 8 + i % 2);
        if constexpr (Config::has_bias) {
          scores[i] = scores[i] * Config::scale +
                      problem.bias(batch, head, query, at_edge.value ? smaller(key, last_key) : key);
        }
        if (at_edge.value && key > (Config::causal ? smaller(query, last_key) : last_key))
          scores[i] = -infinity();
      }
    };
    const bool ragged = is_last && problem.keys() % Config::tile_keys != 0;
    if (ragged || (Config::causal && (tile + 1) * Config::tile_keys > smaller(warp_query, last_query))) {
      apply(Flag<true>{});
    } else {
      apply(Flag<false>{});
    }
  }
};

// A thread holds parts of two rows, 8 apart: element i of a tile lies in row i / 2 % 2.
template <class Config>
struct RunningSoftmax {
  static constexpr float kLog2E = 1.44269504F;
  float top[2] = {-infinity(), -infinity()}, total[2] = {};

  // Turns scores into weights, and brings the sums so far to the same scale.
  INGOT_DEVICE void update(float (&scores)[Config::tile_keys / 2], float (&sums)[Config::value_size / 2]) {
    // Biased scores are scaled already, and may be so low that scaling them before the subtraction overflows.
    constexpr float kScale = Config::has_bias ? kLog2E : Config::scale * kLog2E;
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
        score = fast_exp2(Config::has_bias ? (score - origin) * kScale : score * kScale - scaled_origin);
        total[row] += score;
      }
      INGOT_UNROLL
      for (int i = row * 2; i < Config::value_size / 2; i += 4) sums[i] *= decay, sums[i + 1] *= decay;
    }
  }

  INGOT_DEVICE float normalizer(int row) const {
    const float sum = combine_threads<Sum<float>, 4>(total[row]);
    return sum == 0 ? 0 : fast_reciprocal(sum);
  }
};

}  // namespace ingot
