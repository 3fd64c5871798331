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
  using Half = typename Config::Half;
  using Row = Vec<u32, 4>;  // eight halves
  using Values = Vec<float, 8>;
  static constexpr u32 kTile = 128, kSamples = Config::samples;
  static_assert(Config::threads == 256);

 public:
  INGOT_DEVICE explicit NarrowOperands(const Problem& problem)
      : problem_(problem),
        query_tiles_(blocks_of<Index>(problem.queries(), kTile)),
        matrix_(block_index() % problem.matrices()),  // a token's heads are often neighbours in memory
        tile_(block_index() / problem.matrices()) {}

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

  static INGOT_DEVICE Row as_row(const Vec<Half, 8>& halves) { return __builtin_bit_cast(Row, halves); }
  static INGOT_DEVICE float element(const Row& row, int i) { return from_pair<Half>(row.lane[i / 2], i % 2); }

  static INGOT_DEVICE float peak_of(const Row* rows, int count) {
    u32 peaks = 0;
    INGOT_UNROLL
    for (int i = 0; i < count * 4; ++i)
      peaks = greater_halves<Half>(peaks, rows[i / 4].lane[i % 4] & 0x7fff7fff);
    return maximum(maximum(from_pair<Half>(peaks, 0), from_pair<Half>(peaks, 1)), Config::least_peak);
  }

  // Stores the tile's scale, and gives its reciprocal.
  INGOT_DEVICE float scale_tile(float own_peak, float largest) const {
    const float peak = combine_threads<Max<float>, Config::threads>(own_peak);
    if (thread_index() == 0)
      problem_.write_scale(matrix_, query_tiles_ * (kTile - 1) + tile_, splat<1>(peak * (1 / largest)));
    return largest * fast_reciprocal(peak);
  }

  template <class Narrow, class Value>
  INGOT_DEVICE void store_row(u32 row, float factor, Value value) const {
    const Index offset = problem_.tiles_offset(matrix_, tile_ * kTile + row, inner() * 8);
    store(reinterpret_cast<Narrow*>(problem_.tiles() + offset),
          each_lane<8>([&](int i) { return value(i) * factor; }));
  }

  INGOT_DEVICE void round_queries() const {
    Row rows[8] = {};
    INGOT_UNROLL
    for (u32 i = 0; i < 8; ++i) {
      const Index row = tile_ * kTile + i * 16 + outer();
      if (row < problem_.queries() && inner() * 8 < Config::head_size)
        rows[i] = as_row(problem_.q(batch(), head(), row, inner() * 8));
    }
    INGOT_UNROLL
    for (u32 i = 0; i < 8; ++i) {
      const float peak = combine_threads<Max<float>, 16>(peak_of(rows + i, 1));
      if (inner() == 0)
        problem_.write_scale(matrix_, tile_ * kTile + i * 16 + outer(), splat<1>(peak * (1.0F / 127)));
      store_row<q8>(i * 16 + outer(), 127 * fast_reciprocal(peak),
                    [&](int j) { return element(rows[i], j); });
    }
  }

  INGOT_DEVICE Row key(Index row) const {
    return inner() * 8 < Config::head_size ? as_row(problem_.k(batch(), head(), row, inner() * 8)) : Row{};
  }

  // Every block of a head finds the same bits.
  INGOT_DEVICE Values mean_key() const {
    constexpr u32 kPartsAt = 128;  // after what combine_threads takes
    Values sum{};
    INGOT_UNROLL
    for (u32 i = 0; i < kSamples; i += 16) {
      const Row sample = key(u64{2 * (i + outer()) + 1} * problem_.keys() / (2 * kSamples));
      add_scaled(sum, __builtin_bit_cast(Vec<Half, 8>, sample), 1.0F / kSamples);
    }
    reinterpret_cast<Values*>(shared_memory() + kPartsAt)[thread_index()] = sum;
    sync_block();
    if (float* column = reinterpret_cast<float*>(shared_memory() + kPartsAt) + thread_index();
        thread_index() < 128) {
      float total = 0;
      INGOT_UNROLL
      for (u32 i = 0; i < 16; ++i) total += column[i * 128];
      *column = total;
    }
    sync_block();
    return load_shared<Values>(kPartsAt + inner() * sizeof(Values));
  }

  INGOT_DEVICE void round_keys(Index first) const {
    Row rows[8];
    INGOT_UNROLL
    for (u32 i = 0; i < 8; ++i) rows[i] = key(smaller<Index>(first + i * 16 + outer(), problem_.keys() - 1));
    const Values mean = mean_key();
    // A column's extremes give its peak, so the rows stay halves until they are stored.
    float peak = Config::least_peak;
    INGOT_UNROLL
    for (int j = 0; j < 8; j += 2) {
      constexpr u32 kSigns = 0x80008000;
      u32 most = rows[0].lane[j / 2], negated_least = most ^ kSigns;
      INGOT_UNROLL
      for (int i = 1; i < 8; ++i) {
        most = greater_halves<Half>(most, rows[i].lane[j / 2]);
        negated_least = greater_halves<Half>(negated_least, rows[i].lane[j / 2] ^ kSigns);
      }
      INGOT_UNROLL
      for (int i = 0; i < 2; ++i)
        peak = maximum(peak, maximum(from_pair<Half>(most, i) - mean.lane[j + i],
                                     from_pair<Half>(negated_least, i) + mean.lane[j + i]));
    }
    const float factor = scale_tile(peak, 127);
    INGOT_UNROLL
    for (u32 i = 0; i < 8; ++i)
      store_row<q8>(i * 16 + outer(), factor, [&](int j) { return element(rows[i], j) - mean.lane[j]; });
  }

  // Transposed, since 8-bit wgmma takes only k-major operands. Each 16 keys go in the order in which the
  // lanes hold their scores: 0, 1, 8, 9, 2, 3, 10, 11 and so on.
  INGOT_DEVICE void round_values(Index first) const {
    Row rows[8] = {};
    INGOT_UNROLL
    for (u32 i = 0; i < 8; ++i) {
      const Index row = first + inner() / 2 * 16 + inner() % 2 * 4 + i / 4 * 2 + i / 2 % 2 * 8 + i % 2;
      if (row < problem_.keys() && outer() * 8 < Config::value_size)
        rows[i] = as_row(problem_.v(batch(), head(), row, outer() * 8));
    }
    const float factor = scale_tile(peak_of(rows, 8), 448);
    INGOT_UNROLL
    for (u32 j = 0; j < 8; ++j)
      store_row<f8>(outer() * 8 + j, factor, [&](int i) { return element(rows[i], j); });
  }

  const Problem& problem_;
  Index query_tiles_, matrix_, tile_;
};

template <class Config, class Problem>
INGOT_DEVICE void round_operands(const Problem& problem) {
  NarrowOperands<Config, Problem>(problem).run();
}

}  // namespace ingot
