// Sorts rows that fit a tile, by a bitonic network. A thread holds eight neighbouring entries, so most
// exchanges stay in its registers or its warp.
#pragma once

#include "sort/keys.cuh"

namespace ingot {

// A key and the slot that it came from. No two are equal, so any sorting network is stable.
template <class Word>
struct PackedEntry {
  Word word;

  static INGOT_DEVICE PackedEntry of(Word key, u32 slot) { return {key << 16 | slot}; }
  INGOT_DEVICE u32 slot() const { return word & 0xffff; }
  INGOT_DEVICE bool precedes(const PackedEntry& other) const { return word < other.word; }
  INGOT_DEVICE PackedEntry in_lane(int mask) const { return {shuffle_xor(word, mask)}; }
};

struct WideEntry {
  u64 key;
  u32 place;

  static INGOT_DEVICE WideEntry of(u64 key, u32 slot) { return {key, slot}; }
  INGOT_DEVICE u32 slot() const { return place; }
  INGOT_DEVICE bool precedes(const WideEntry& other) const {
    return key != other.key ? key < other.key : place < other.place;
  }
  INGOT_DEVICE WideEntry in_lane(int mask) const {
    return {shuffle_xor(key, mask), shuffle_xor(place, mask)};
  }
};

constexpr u32 kHeldEntries = 8;

// The stages of one merge whose gaps lie within a thread. `descends(i)` gives the direction of entry i's run.
template <u32 kSpan, class Entry, class Direction>
INGOT_DEVICE void merge_held(Entry (&entries)[kHeldEntries], Direction descends) {
  INGOT_UNROLL
  for (u32 gap = kSpan / 2; gap > 0; gap /= 2) {
    INGOT_UNROLL
    for (u32 i = 0; i < kHeldEntries; ++i) {
      if ((i & gap) != 0) continue;
      const Entry a = entries[i], b = entries[i | gap];
      const bool swaps = b.precedes(a) != descends(i);
      entries[i] = swaps ? b : a, entries[i | gap] = swaps ? a : b;
    }
  }
}

// One stage, with the thread whose index differs by `mask`.
template <class Config, class Entry>
INGOT_DEVICE void exchange_entries(Entry (&entries)[kHeldEntries], u32 mask, bool descends) {
  auto* shared = reinterpret_cast<Entry*>(shared_memory());
  const u32 thread = thread_index();
  const bool keeps_later = ((thread & mask) != 0) != descends;
  const auto take = [&](Entry& own, const Entry& other) {
    own = other.precedes(own) != keeps_later ? other : own;
  };
  if (mask < 32) {
    INGOT_UNROLL
    for (Entry& entry : entries) take(entry, entry.in_lane(static_cast<int>(mask)));
    return;
  }
  INGOT_UNROLL
  for (u32 i = 0; i < kHeldEntries; ++i) shared[i * Config::threads + thread] = entries[i];
  sync_block();
  INGOT_UNROLL
  for (u32 i = 0; i < kHeldEntries; ++i) take(entries[i], shared[i * Config::threads + (thread ^ mask)]);
  sync_block();
}

// A block takes several rows where those are short.
template <class Config, class Problem>
INGOT_DEVICE void sort_tiles(const Problem& problem) {
  using Index = typename Problem::Index;
  using Entry = typename Config::Entry;
  constexpr u32 kTeam = Config::tile / kHeldEntries;
  const u32 member = thread_index() % kTeam, team = thread_index() / kTeam;
  const Index row = static_cast<Index>(block_index()) * (Config::threads / kTeam) + team;
  const bool has_row = row < problem.rows();
  let_later_kernels_start();
  wait_for_earlier_kernels();

  Entry entries[kHeldEntries];
  INGOT_UNROLL
  for (u32 i = 0; i < kHeldEntries; ++i) {
    const u32 slot = i * kTeam + member;
    const bool is_inside = has_row && slot < problem.length();
    entries[i] = Entry::of(
        is_inside ? key_of<Config>(problem.input(row, slot).lane[0]) : ~typename Config::Key{0}, slot);
  }
  merge_held<2>(entries, [](u32 i) { return (i & 2) != 0; });
  merge_held<4>(entries, [](u32 i) { return (i & 4) != 0; });
  INGOT_ROLLED
  for (u32 threads = 1; threads <= kTeam; threads *= 2) {
    const bool descends = (member & threads) != 0;
    INGOT_ROLLED
    for (u32 mask = threads / 2; mask > 0; mask /= 2) exchange_entries<Config>(entries, mask, descends);
    merge_held<kHeldEntries>(entries, [&](u32 /*i*/) { return descends; });
  }

  // Through shared memory, so that neighbouring threads write neighbouring results.
  auto* slots = reinterpret_cast<u16*>(shared_memory()) + team * Config::tile;
  INGOT_UNROLL
  for (u32 i = 0; i < kHeldEntries; ++i) slots[member * kHeldEntries + i] = entries[i].slot();
  sync_block();
  for (Index to = member; has_row && to < problem.count(); to += kTeam)
    move_element<Config>(problem, row, Index{slots[to]}, to);
}

}  // namespace ingot
