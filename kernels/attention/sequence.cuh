// Where some queries lie, and which keys they see. Lengths are below 2^29, so an int holds any sum of them.
#pragma once

#include "common/scalar.cuh"

namespace ingot {

// A run of kQueries queries in one head of one sequence.
template <class Config, int kQueries>
struct Sequence {
  u32 batch, head, queries, keys;
  u32 first_query;                     // within the sequence
  u32 query_start = 0, key_start = 0;  // the sequence's first rows in packed operands

  template <class Problem, class Task>
  INGOT_DEVICE void locate(const Problem& problem, Task task) {
    const u32 heads = problem.heads();
    if constexpr (Config::packed) {
      head = task % heads;
      locate_slot(problem, task / heads);
    } else {
      const u32 runs = blocks_of<u32>(problem.queries(), kQueries);
      // Later queries go first: under a causal mask they take longest.
      first_query = (runs - 1 - task % runs) * kQueries;
      head = task / runs % heads;
      if constexpr (Config::placed) wait_for_earlier_kernels();
      locate_whole(problem, task / runs / heads);
    }
  }

  // All but the head and the run, of a sequence that is not packed.
  template <class Problem>
  INGOT_DEVICE void locate_whole(const Problem& problem, u32 sequence) {
    batch = sequence, queries = problem.queries(), keys = problem.keys();
    constexpr i64 kFar = 1 << 30;
    if constexpr (Config::placed)
      shift_ = static_cast<int>(
          warp_uniform(static_cast<u32>(maximum(minimum(problem.place(batch), kFar), -kFar))));
  }

  INGOT_DEVICE bool is_idle() const { return Config::packed && first_query >= queries; }

  // The result of a query whose weights add up to zero.
  template <class Problem>
  INGOT_DEVICE float without_weights(const Problem& problem) const {
    bool is_nan = !Config::zeroes_hidden && keys > 0;
    if constexpr (Config::packed)
      is_nan = is_nan || problem.query_offset(0) == kBadOffset || problem.key_offset(0) == kBadOffset;
    return is_nan ? not_a_number() : 0;
  }

  // The band. Either end may lie outside the keys.
  INGOT_DEVICE int place(u32 query) const {
    if constexpr (Config::placed) return static_cast<int>(query) + shift_;
    return static_cast<int>(Config::from_end ? query + keys - queries : query);
  }
  INGOT_DEVICE int first_key(u32 query) const {
    return Config::before < 0 ? 0 : place(query) - Config::before;
  }
  INGOT_DEVICE int last_key(u32 query) const {
    const int last = static_cast<int>(keys) - 1;
    return Config::after < 0 ? last : smaller(place(query) + Config::after, last);
  }

 private:
  static constexpr u32 kBadOffset = ~0U;  // see offsets.cuh
  int shift_ = 0;                         // of a placed band

  // The host does not know the lengths, so it launches slots: span s gets those from start / kQueries + s on,
  // which is enough for any lengths and leaves at most one idle. The spans are the sequences, after one for
  // the rows before them and before one for the rows after them. Those two have no keys, and so give zeros.
  template <class Problem>
  INGOT_DEVICE void locate_slot(const Problem& problem, u32 slot) {
    wait_for_earlier_kernels();
    const u32 sequences = problem.sequences();
    const u32 span = warp_uniform(count_leading(
        sequences + 1, [&](u32 i) { return problem.query_offset(i) / kQueries + i + 1 <= slot; }));
    batch = span - 1;
    query_start = warp_uniform(span == 0 ? 0 : problem.query_offset(batch));
    const u32 end = span > sequences ? kBadOffset : problem.query_offset(span);
    queries = warp_uniform(end == kBadOffset ? problem.live() : end) - query_start;
    first_query = (slot - span - query_start / kQueries) * kQueries;
    key_start = warp_uniform(batch < sequences ? problem.key_offset(batch) : 0);
    keys = warp_uniform(batch < sequences ? problem.key_offset(span) : 0) - key_start;
  }
};

// Where rows of NaN weights are zeroed, this keeps those out of the sums, which then have only the NaNs of
// the values. The total weight keeps its NaN, and its reciprocal zeroes the row in the end.
template <class Config, class Number>
INGOT_DEVICE Number without_nan(Number weight) {
  return Config::zeroes_nan ? fmax(weight, Number{0}) : weight;
}

// What a layout says of a block.
constexpr u32 kHidden = 0, kScored = 1, kUnscored = 2;

}  // namespace ingot
