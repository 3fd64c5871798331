// For top-k of long rows: keeps the `count` elements of each tile that would sort first, in the order that
// they had. A block finds the last key among those bit by bit, by counting the keys below each guess.
#pragma once

#include "sort/keys.cuh"

namespace ingot {

template <class Config, class Problem>
INGOT_DEVICE void select_from_tiles(const Problem& problem) {
  using Index = typename Problem::Index;
  using Key = typename Config::Key;
  constexpr u32 kTile = Config::threads * Config::held;
  static_assert(kTile < 1 << 16);
  const Index tiles = blocks_of<Index>(problem.length(), kTile);
  const Index row = block_index() / tiles, tile = block_index() % tiles;
  const Index first = tile * kTile + thread_index() * Config::held;
  const u32 wanted = smaller<Index>(problem.count(), problem.length() - tile * kTile);
  let_later_kernels_start();
  wait_for_earlier_kernels();

  // Past the row's end are the greatest keys, in the last places, so none of them is ever kept.
  Key keys[Config::held];
  INGOT_UNROLL
  for (u32 i = 0; i < Config::held; i += Problem::lanes) {
    const auto values = problem.vector(row, smaller<Index>(first + i, problem.length() - Problem::lanes));
    INGOT_UNROLL
    for (u32 j = 0; j < Problem::lanes; ++j)
      keys[i + j] = first + i < problem.length() ? key_of<Config>(values.lane[j]) : ~Key{0};
  }
  const auto count_where = [&](auto holds) {
    u32 count = 0;
    INGOT_UNROLL
    for (const Key key : keys) count += holds(key) ? 1 : 0;
    return count;
  };
  Key last = 0;
  INGOT_ROLLED
  for (Key bit = Key{1} << (Config::key_bits - 1); bit != 0; bit /= 2) {
    const u32 below = count_where([&](Key key) { return key < (last | bit); });
    if (combine_threads<Sum<u32>, Config::threads>(below) < wanted) last |= bit;
  }

  // Of the keys that equal the last, the earliest stay.
  const u32 own = count_where([&](Key key) { return key < last; }) |
                  count_where([&](Key key) { return key == last; }) << 16;
  const auto [before, total] = scan_threads<Sum<u32>, Config::threads>(own);
  const u32 ties = wanted - (total & 0xffff), earlier_ties = smaller(before >> 16, ties);
  u32 kept = 0, ties_left = ties - earlier_ties;
  INGOT_UNROLL
  for (u32 i = 0; i < Config::held; ++i) {
    const bool is_tie = keys[i] == last && ties_left > 0;
    ties_left -= is_tie ? 1 : 0;
    kept |= keys[i] < last || is_tie ? 1U << i : 0;
  }
  for (Index to = tile * problem.count() + (before & 0xffff) + earlier_ties; kept != 0;
       kept &= kept - 1, ++to)
    move_element<Config>(problem, row, first + count_bits(~kept & (kept - 1)), to);
}

}  // namespace ingot
