// Sorts each row of a [rows, length] view, and gives positions. Tiles are sorted in shared memory; longer
// rows then merge those runs, many at a time. Every run keeps only its first `count`, which makes top-k
// cheap.
#pragma once

#include "common/epilogue.cuh"

namespace ingot {

constexpr u32 kNoPosition = 0xffffffffU;

// No two entries are equal, since positions break ties. So any sorting network is stable.
template <class Config>
struct Entry {
  typename Config::Number key;
  u32 position;

  INGOT_DEVICE bool precedes(const Entry& other) const {
    if (position != kNoPosition && other.position != kNoPosition) {
      const auto is_below = [](auto a, auto b) { return a < b || (b != b && a == a); };
      if (is_below(key, other.key)) return !Config::descending;
      if (is_below(other.key, key)) return Config::descending;
    }
    return position < other.position;
  }
};

// A bitonic network. A block takes two entries for each thread, so several tiles where those are short.
template <class Config, class Problem>
INGOT_DEVICE void sort_tiles(const Problem& problem) {
  using Index = typename Problem::Index;
  constexpr u32 kTile = Config::run, kEntries = 2 * Config::threads;
  auto* entries = reinterpret_cast<Entry<Config>*>(shared_memory());
  const u32 thread = thread_index();
  const Index runs = blocks_of<Index>(problem.length(), kTile);
  const auto for_own_entries = [&](auto body) {
    for (u32 i = thread; i < kEntries; i += Config::threads) {
      const Index tile = static_cast<Index>(block_index()) * (kEntries / kTile) + i / kTile;
      const Index row = tile / runs, at = tile % runs * kTile + i % kTile;
      body(entries[i], row, at, row < problem.rows() && at < problem.length());
    }
  };
  let_later_kernels_start();
  wait_for_earlier_kernels();

  for_own_entries([&](Entry<Config>& entry, Index row, Index at, bool inside) {
    entry = {{}, kNoPosition};
    if (inside) entry = {widen(problem.input(row, at).lane[0]), static_cast<u32>(at)};
  });
  for (u32 span = 2; span <= kTile; span *= 2) {
    for (u32 gap = span / 2; gap > 0; gap /= 2) {
      sync_block();
      // The first step mirrors its span, so that every span ends up in the same direction.
      const u32 low = 2 * thread - (thread & (gap - 1)),
                high = 2 * gap == span ? low ^ (span - 1) : low + gap;
      const Entry<Config> a = entries[low], b = entries[high];
      if (b.precedes(a)) {
        entries[low] = b;
        entries[high] = a;
      }
    }
  }
  sync_block();
  for_own_entries([&](const Entry<Config>& entry, Index row, Index at, bool inside) {
    if (inside && at % kTile < problem.count())
      finish(problem, splat<1>(i64{entry.position}), problem.fetch(row, at), row, at);
  });
}

// Each thread takes one entry, and finds its place by searching the other runs of its group.
template <class Config, class Problem>
INGOT_DEVICE void merge_runs(const Problem& problem) {
  using Index = typename Problem::Index;
  const Index kept = smaller<Index>(problem.count(), Config::run),
              runs = blocks_of<Index>(problem.length(), Config::run);
  const Index i = static_cast<Index>(block_index()) * Config::threads + thread_index();
  const Index row = i / kept / runs, own = i / kept % runs, first = own / Config::ways * Config::ways;
  const auto length_of = [&](Index run) {
    return smaller<Index>(kept, problem.length() - run * Config::run);
  };
  const auto entry_at = [&](Index run, Index place) {
    const auto position = static_cast<u32>(problem.sorted(row, run * Config::run + place).lane[0]);
    return Entry<Config>{widen(problem.input(row, position).lane[0]), position};
  };
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (row >= problem.rows() || i % kept >= length_of(own)) return;

  const Entry<Config> entry = entry_at(own, i % kept);
  Index place = i % kept;
  for (Index run = first; run < smaller<Index>(first + Config::ways, runs) && place < problem.count();
       ++run) {
    if (run != own)
      place += count_leading(length_of(run), [&](Index at) { return entry_at(run, at).precedes(entry); });
  }
  const Index at = first * Config::run + place;
  if (place < problem.count())
    finish(problem, splat<1>(i64{entry.position}), problem.fetch(row, at), row, at);
}

}  // namespace ingot
