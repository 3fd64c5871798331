// Rounds queries, keys and values to 8 bits for narrow.cuh, as the primitive Attention defines. A block makes
// one tile of 128 rows of 128 bytes. A head has those of its queries, then one of keys and one of values in
// turn. Its scales lie likewise, with one for each query and one for each other tile.
#pragma once

#include "common/lanes.cuh"
#include "common/reducers.cuh"

namespace ingot {

template <class Config, class Problem>
class NarrowOperands {
  using Index = typename Problem::Index;
  using Values = Vec<float, 8>;
  static constexpr u32 kTile = 128, kSamples = Config::samples;
  static_assert(Config::threads == 256);

 public:
  INGOT_DEVICE explicit NarrowOperands(const Problem& problem)
      : problem_(problem),
        query_tiles_(blocks_of<Index>(problem.queries(), kTile)),
        tiles_(query_tiles_ + 2 * blocks_of<Index>(problem.keys(), kTile)),
        matrix_(block_index() / tiles_),
        tile_(block_index() % tiles_) {}

  INGOT_DEVICE void run() const {
    let_later_kernels_start();
    wait_for_earlier_kernels();
    if (tile_ < query_tiles_) return round_queries();
    const Index first = (tile_ - query_tiles_) / 2 * kTile;
    (tile_ - query_tiles_) % 2 == 0 ? round_keys(first) : round_values(first);
  }

 private:
  static INGOT_DEVICE u32 inner() { return thread_index() % 16; }
  static INGOT_DEVICE u32 outer() { return thread_index() / 16; }
  INGOT_DEVICE Index batch() const { return matrix_ / problem_.heads(); }
  INGOT_DEVICE Index head() const { return matrix_ % problem_.heads(); }

  static INGOT_DEVICE float peak_of(const Values& values, float peak = Config::least_peak) {
    INGOT_UNROLL
    for (const float value : values.lane) peak = maximum(peak, fabs(value));
    return peak;
  }

  // Stores the tile's scale, and gives its reciprocal.
  INGOT_DEVICE float scale_tile(const Values (&rows)[8], float largest) const {
    float peak = Config::least_peak;
    INGOT_UNROLL
    for (const Values& row : rows) peak = peak_of(row, peak);
    peak = combine_threads<Max<float>, Config::threads>(peak);
    if (thread_index() == 0)
      problem_.write_scale(matrix_, query_tiles_ * (kTile - 1) + tile_, splat<1>(peak / largest));
    return largest / peak;
  }

  template <class Narrow, class Element>
  INGOT_DEVICE void store_row(u32 row, float factor, Element element) const {
    const Index offset = problem_.tiles_offset(matrix_, tile_ * kTile + row, inner() * 8);
    store(reinterpret_cast<Narrow*>(problem_.tiles() + offset),
          each_lane<8>([&](int i) { return element(i) * factor; }));
  }

  INGOT_DEVICE void round_queries() const {
    Values rows[8] = {};
    INGOT_UNROLL
    for (u32 i = 0; i < 8; ++i) {
      const Index row = tile_ * kTile + i * 16 + outer();
      if (row < problem_.queries() && inner() * 8 < Config::head_size)
        rows[i] = widen_lanes(problem_.q(batch(), head(), row, inner() * 8));
    }
    INGOT_UNROLL
    for (u32 i = 0; i < 8; ++i) {
      const float peak = combine_threads<Max<float>, 16>(peak_of(rows[i]));
      if (inner() == 0) problem_.write_scale(matrix_, tile_ * kTile + i * 16 + outer(), splat<1>(peak / 127));
      store_row<q8>(i * 16 + outer(), 127 / peak, [&](int j) { return rows[i].lane[j]; });
    }
  }

  INGOT_DEVICE Values key(Index row) const {
    return inner() * 8 < Config::head_size ? widen_lanes(problem_.k(batch(), head(), row, inner() * 8))
                                           : Values{};
  }

  // Every block of a head finds the same bits.
  INGOT_DEVICE Values mean_key() const {
    constexpr u32 kPartsAt = 128;  // after what combine_threads takes
    Values sum{};
    INGOT_UNROLL
    for (u32 i = 0; i < kSamples; i += 16)
      add_scaled(sum, key(u64{2 * (i + outer()) + 1} * problem_.keys() / (2 * kSamples)), 1.0F / kSamples);
    reinterpret_cast<Values*>(shared_memory() + kPartsAt)[thread_index()] = sum;
    sync_block();
    Values mean{};
    INGOT_UNROLL
    for (u32 i = 0; i < 16; ++i)
      add_scaled(mean, load_shared<Values>(kPartsAt + (i * 16 + inner()) * sizeof(Values)), 1.0F);
    return mean;
  }

  INGOT_DEVICE void round_keys(Index first) const {
    Values rows[8];
    INGOT_UNROLL
    for (u32 i = 0; i < 8; ++i) rows[i] = key(smaller<Index>(first + i * 16 + outer(), problem_.keys() - 1));
    const Values mean = mean_key();
    INGOT_UNROLL
    for (Values& row : rows) add_scaled(row, mean, -1.0F);
    const float factor = scale_tile(rows, 127);
    INGOT_UNROLL
    for (u32 i = 0; i < 8; ++i)
      store_row<q8>(i * 16 + outer(), factor, [&](int j) { return rows[i].lane[j]; });
  }

  // Transposed, since 8-bit wgmma takes only k-major operands. Each 16 keys go in the order in which the
  // lanes hold their scores: 0, 1, 8, 9, 2, 3, 10, 11 and so on.
  INGOT_DEVICE void round_values(Index first) const {
    Values rows[8] = {};
    INGOT_UNROLL
    for (u32 i = 0; i < 8; ++i) {
      const Index row = first + inner() / 2 * 16 + inner() % 2 * 4 + i / 4 * 2 + i / 2 % 2 * 8 + i % 2;
      if (row < problem_.keys() && outer() * 8 < Config::value_size)
        rows[i] = widen_lanes(problem_.v(batch(), head(), row, outer() * 8));
    }
    const float factor = scale_tile(rows, 448);
    INGOT_UNROLL
    for (u32 j = 0; j < 8; ++j)
      store_row<f8>(outer() * 8 + j, factor, [&](int i) { return rows[i].lane[j]; });
  }

  const Problem& problem_;
  Index query_tiles_, tiles_, matrix_, tile_;
};

template <class Config, class Problem>
INGOT_DEVICE void round_operands(const Problem& problem) {
  NarrowOperands<Config, Problem>(problem).run();
}

}  // namespace ingot
