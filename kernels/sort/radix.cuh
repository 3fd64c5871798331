// One pass of a radix sort, for rows that are longer than a tile. A row is cut into chunks of whole tiles,
// and a block takes a chunk. One kernel counts each chunk's digits. In the other, each block adds up those
// counts for itself and moves its elements. Both rank a tile's elements by ballots, so they need no atomics
// and keep equal digits in order.
#pragma once

#include "sort/keys.cuh"

namespace ingot {

constexpr u32 kDigits = 256;

template <class Config, class Problem>
struct RadixChunk {
  using Index = typename Problem::Index;
  using Value = decltype(Problem{}.input(0, 0));
  static constexpr u32 kWarps = Config::threads / 32, kTile = Config::threads * Config::held;
  static_assert(Config::threads % kDigits == 0);

  // Shared memory has room for scan_threads, a count of each digit for each warp, and each digit's shift. To
  // move elements, it also has a tile of them.
  static INGOT_DEVICE u32* counts(u32 warp) {
    return reinterpret_cast<u32*>(shared_memory()) + kWarps + warp * kDigits;
  }
  static INGOT_DEVICE u32* shifts() { return counts(kWarps); }
  static INGOT_DEVICE i32* sorted_positions() { return reinterpret_cast<i32*>(counts(kWarps + 1)); }
  static INGOT_DEVICE Value* sorted_values() { return reinterpret_cast<Value*>(sorted_positions() + kTile); }

  INGOT_DEVICE explicit RadixChunk(const Problem& of)
      : problem(of), row(block_index() / of.chunks()), chunk(block_index() % of.chunks()) {
    const Index size = blocks_of<Index>(blocks_of<Index>(of.length(), kTile), of.chunks()) * kTile;
    start = chunk * size, end = smaller<Index>(start + size, of.length());
  }

  // Of this thread's i-th element of the tile.
  INGOT_DEVICE Index place_of(u32 i) const {
    return start + (thread_index() / 32 * Config::held + i) * 32 + thread_index() % 32;
  }
  INGOT_DEVICE u32 digit_of(const Value& value) const {
    return (key_of<Config>(value.lane[0]) >> problem.shift()) % kDigits;
  }
  INGOT_DEVICE auto load_tile() const {
    return each_lane<Config::held>(
        [&](u32 i) { return problem.input(row, smaller<Index>(place_of(i), end - 1)); });
  }

  static INGOT_DEVICE void clear_counts() {
    INGOT_UNROLL
    for (u32 digit = 0; digit < kDigits; digit += 32)
      counts(thread_index() / 32)[digit + thread_index() % 32] = 0;
    sync_warp();
  }

  // Counts the thread's i-th element, and gives the warp's earlier ones of that digit. The whole warp calls
  // it.
  INGOT_DEVICE u32 rank(u32 i, u32 digit) const {
    const bool is_real = place_of(i) < end;
    const u32 peers = lanes_holding<8>(digit, digit) & ballot(is_real);
    const u32 earlier_peers = count_bits(peers & ((1U << thread_index() % 32) - 1));
    u32& count = counts(thread_index() / 32)[digit];
    const u32 earlier = count + earlier_peers;
    sync_warp();
    if (is_real && earlier_peers == 0) count = earlier + count_bits(peers);
    sync_warp();
    return earlier;
  }

  // Of the digit with this thread's number, over the warps. Threads past the digits get 0.
  static INGOT_DEVICE u32 total_count() {
    u32 total = 0;
    INGOT_UNROLL
    for (u32 warp = 0; warp < kWarps; ++warp)
      total += thread_index() < kDigits ? counts(warp)[thread_index()] : 0;
    return total;
  }

  const Problem& problem;
  const Index row, chunk;
  Index start, end;  // of what is left of the chunk
};

template <class Config, class Problem>
INGOT_DEVICE void count_digits(const Problem& problem) {
  RadixChunk<Config, Problem> own(problem);
  let_later_kernels_start();
  own.clear_counts();
  wait_for_earlier_kernels();
  for (; own.start < own.end; own.start += own.kTile) {
    const auto values = own.load_tile();
    INGOT_UNROLL
    for (u32 i = 0; i < Config::held; ++i) own.rank(i, own.digit_of(values.lane[i]));
  }
  sync_block();
  if (thread_index() < kDigits)
    problem.write(own.row, own.chunk, thread_index(), splat<1>(own.total_count()));
}

// Where the chunk's first element of the digit with this thread's number goes.
template <class Config, class Problem>
INGOT_DEVICE u32 first_destination(const RadixChunk<Config, Problem>& own) {
  using Index = typename Problem::Index;
  constexpr u32 kParts = Config::threads / kDigits, kAhead = 32;
  const u32 digit = thread_index() % kDigits, part = thread_index() / kDigits;
  const Index chunks = own.problem.chunks();
  u32 all = 0, before = 0;
  for (Index first = part; first < chunks; first += kParts * kAhead) {
    INGOT_UNROLL
    for (u32 i = 0; i < kAhead; ++i) {
      const Index chunk = first + i * kParts;
      const u32 count = chunk < chunks ? own.problem.counted(own.row, chunk, digit).lane[0] : 0;
      all += count, before += chunk < own.chunk ? count : 0;
    }
  }
  own.counts(part)[digit] = all, own.counts(kParts + part)[digit] = before;
  sync_block();
  all = before = 0;
  INGOT_UNROLL
  for (u32 i = 0; i < kParts; ++i) all += own.counts(i)[digit], before += own.counts(kParts + i)[digit];
  return scan_threads<Sum<u32>, Config::threads>(all).before + before;
}

template <class Config, class Problem>
INGOT_DEVICE void move_by_digit(const Problem& problem) {
  using Index = typename Problem::Index;
  RadixChunk<Config, Problem> own(problem);
  const u32 thread = thread_index();
  let_later_kernels_start();
  wait_for_earlier_kernels();
  for (u32 destination = first_destination(own); own.start < own.end; own.start += own.kTile) {
    const auto values = own.load_tile();
    const auto positions = each_lane<Config::held>(
        [&](u32 i) { return problem.position(own.row, smaller<Index>(own.place_of(i), own.end - 1)); });
    own.clear_counts();
    const auto digits = each_lane<Config::held>([&](u32 i) { return own.digit_of(values.lane[i]); });
    const auto ranks = each_lane<Config::held>([&](u32 i) { return own.rank(i, digits.lane[i]); });
    sync_block();

    // The tile is put in order first, so that neighbouring threads write neighbouring places.
    const u32 count = own.total_count();
    u32 first = scan_threads<Sum<u32>, Config::threads>(count).before;
    if (thread < kDigits) {
      own.shifts()[thread] = destination - first;
      destination += count;
      INGOT_UNROLL
      for (u32 warp = 0; warp < own.kWarps; ++warp) {
        const u32 of_warp = own.counts(warp)[thread];
        own.counts(warp)[thread] = first, first += of_warp;
      }
    }
    sync_block();
    INGOT_UNROLL
    for (u32 i = 0; i < Config::held; ++i) {
      const u32 place = own.counts(thread / 32)[digits.lane[i]] + ranks.lane[i];
      if (own.place_of(i) < own.end)
        own.sorted_values()[place] = values.lane[i], own.sorted_positions()[place] = positions.lane[i];
    }
    sync_block();
    INGOT_UNROLL
    for (u32 place = thread, i = 0; i < Config::held; ++i, place += Config::threads) {
      if (own.start + place >= own.end) break;
      const auto value = own.sorted_values()[place];
      const Index to = own.shifts()[own.digit_of(value)] + place;
      if (to < problem.count())
        put_element<Config>(problem, own.row, to, value, own.sorted_positions()[place]);
    }
  }
}

}  // namespace ingot
