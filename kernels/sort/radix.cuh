// One pass of a radix sort, for rows that are longer than a tile. One kernel counts each tile's digits, a
// scan turns the counts into offsets, and another kernel moves the elements. Both rank a tile's elements by
// ballots, so they need no atomics and keep equal digits in order.
#pragma once

#include "sort/keys.cuh"

namespace ingot {

constexpr u32 kDigits = 256;  // and as many threads

template <class Config, class Problem>
struct RadixTile {
  using Index = typename Problem::Index;
  static constexpr u32 kWarps = kDigits / 32, kSize = kDigits * Config::held;
  static_assert(Config::threads == kDigits);

  // Shared memory has room for scan_threads, a count of each digit for each warp, each digit's shift and the
  // slots.
  static INGOT_DEVICE u32* counts(u32 warp) {
    return reinterpret_cast<u32*>(shared_memory()) + kWarps + warp * kDigits;
  }
  static INGOT_DEVICE u32* shifts() { return counts(kWarps); }
  static INGOT_DEVICE u16* slots() { return reinterpret_cast<u16*>(counts(kWarps + 1)); }

  static INGOT_DEVICE u32 slot_of(u32 i) {
    return (thread_index() / 32 * Config::held + i) * 32 + thread_index() % 32;
  }

  INGOT_DEVICE explicit RadixTile(const Problem& of)
      : problem(of),
        tiles(blocks_of<Index>(of.length(), kSize)),
        row(block_index() / tiles),
        tile(block_index() % tiles) {}

  // Past the row's end lies the last digit, in the last places.
  INGOT_DEVICE u32 digit_at(u32 slot) const {
    const Index at = tile * kSize + slot;
    return at < problem.length()
               ? (key_of<Config>(problem.input(row, at).lane[0]) >> problem.shift()) % kDigits
               : kDigits - 1;
  }

  // Leaves in `counts` how many of each digit the earlier warps have. Returns the tile's count of this
  // thread's digit.
  INGOT_DEVICE u32 rank() {
    const u32 thread = thread_index();
    INGOT_UNROLL
    for (u32 i = 0; i < Config::held; ++i) digits[i] = digit_at(slot_of(i));
    INGOT_UNROLL
    for (u32 warp = 0; warp < kWarps; ++warp) counts(warp)[thread] = 0;
    sync_block();
    INGOT_UNROLL
    for (u32 i = 0; i < Config::held; ++i) {
      u32 peers = ~0U;
      INGOT_UNROLL
      for (u32 bit = 1; bit < kDigits; bit *= 2)
        peers &= ballot((digits[i] & bit) != 0) ^ ((digits[i] & bit) != 0 ? 0 : ~0U);
      u32& count = counts(thread / 32)[digits[i]];
      const u32 earlier_peers = count_bits(peers & ((1U << thread % 32) - 1));
      ranks[i] = count + earlier_peers;
      sync_warp();
      if (earlier_peers == 0) count = ranks[i] + count_bits(peers);
      sync_warp();
    }
    sync_block();
    u32 total = 0;
    INGOT_UNROLL
    for (u32 warp = 0; warp < kWarps; ++warp) {
      const u32 count = counts(warp)[thread];
      counts(warp)[thread] = total, total += count;
    }
    return total;
  }

  const Problem& problem;
  const Index tiles, row, tile;
  u32 digits[Config::held], ranks[Config::held];  // a rank counts the warp's earlier elements of that digit
};

// Writes [rows, digits, tiles].
template <class Config, class Problem>
INGOT_DEVICE void count_digits(const Problem& problem) {
  RadixTile<Config, Problem> own(problem);
  let_later_kernels_start();
  wait_for_earlier_kernels();
  problem.write(own.row, thread_index() * own.tiles + own.tile, splat<1>(own.rank()));
}

// `ends(row, i)` is the running sum of those counts.
template <class Config, class Problem>
INGOT_DEVICE void move_by_digit(const Problem& problem) {
  using Index = typename Problem::Index;
  using Tile = RadixTile<Config, Problem>;
  Tile own(problem);
  const u32 thread = thread_index();
  let_later_kernels_start();
  wait_for_earlier_kernels();
  const u32 end = problem.ends(own.row, thread * own.tiles + own.tile).lane[0], count = own.rank();

  // The tile is put in order first, so that neighbouring threads write neighbouring places.
  const u32 start = scan_threads<Sum<u32>, kDigits>(count).before;
  Tile::shifts()[thread] = end - count - start;
  INGOT_UNROLL
  for (u32 warp = 0; warp < Tile::kWarps; ++warp) Tile::counts(warp)[thread] += start;
  sync_block();
  INGOT_UNROLL
  for (u32 i = 0; i < Config::held; ++i)
    Tile::slots()[Tile::counts(thread / 32)[own.digits[i]] + own.ranks[i]] = Tile::slot_of(i);
  sync_block();
  INGOT_UNROLL
  for (u32 i = 0; i < Config::held; ++i) {
    const u32 place = i * kDigits + thread, slot = Tile::slots()[place];
    const Index from = own.tile * Tile::kSize + slot, to = Tile::shifts()[own.digit_at(slot)] + place;
    if (from < problem.length() && to < problem.count()) move_element<Config>(problem, own.row, from, to);
  }
}

}  // namespace ingot
