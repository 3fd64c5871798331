// A scatter of few updates, in one launch. Each warp goes through all the indices of its batch in order, 32
// at a time, and ballots tell each thread which of them are for its own vector of results.
//
//   target(batch, at, is_valid)   the row that an update goes to; an index out of range clears `is_valid`
//   Config::rows                  the rows in a vector: 1, or all its lanes where a row is one element
#pragma once

#include "indexed/indexed.cuh"

namespace ingot {

// Unlike `checked_index`, it has no branch to keep loads apart.
template <class Index>
INGOT_DEVICE Index wrapped_index(i64 index, Index size, bool wrap_negative, bool& is_valid) {
  if (wrap_negative && index < 0) index += static_cast<i64>(size);
  is_valid &= static_cast<u64>(index) < size;
  return static_cast<Index>(index);
}

template <class Config, class Problem>
INGOT_DEVICE void scatter_in_order(const Problem& problem) {
  using Index = typename Problem::Index;
  using Reducer = typename Config::Reducer;
  using State = typename Reducer::State;
  constexpr int kLanes = Problem::lanes;
  const u32 lane = thread_index() % 32;
  const Index warp = (static_cast<Index>(block_index()) * Config::threads + thread_index()) / 32;
  const Index warps = blocks_of<Index>(problem.elements(), 32 * kLanes), batch = warp / warps;
  const Index first = warp % warps * 32 * kLanes, i = first + lane * kLanes;
  // The warp's vectors lie in up to 32 neighbouring runs of rows.
  const Index run = problem.width() * Config::rows, first_run = first / run;
  const Index last_place = (first + 31 * kLanes) / run - first_run, place = i / run - first_run;
  const bool has_result = i < problem.elements();
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (batch >= problem.batches()) return;

  const auto data = problem.data(batch, has_result ? i : first);
  auto result = each_lane<kLanes>([&](int j) { return static_cast<State>(widen(data.lane[j])); });
  bool is_valid = true;
  const auto merge = [&](Index at) {
    const auto update = problem.update(batch, at, i % problem.width());
    const int row = Config::rows > 1 ? problem.target(batch, at, is_valid) % Config::rows : 0;
    INGOT_UNROLL
    for (int j = 0; j < kLanes; ++j) {
      const auto value = static_cast<State>(widen(update.lane[j / Config::rows]));
      if (j % Config::rows == row) result.lane[j] = Reducer::combine(result.lane[j], value);
    }
  };
  for (Index start = 0; start < problem.updates(); start += 32 * Config::ahead) {
    const auto places = each_lane<Config::ahead>([&](int j) {
      const Index at = start + j * 32 + lane;
      const Index row = problem.target(batch, smaller<Index>(at, problem.updates() - 1), is_valid);
      return at < problem.updates() ? row / Config::rows - first_run : last_place + 1;
    });
    INGOT_UNROLL
    for (int j = 0; j < Config::ahead; ++j) {
      u32 own = ballot(places.lane[j] <= last_place);
      if (own == 0) continue;
      own &= lanes_holding<5>(static_cast<u32>(places.lane[j]), static_cast<u32>(place));
      for (; own != 0 && has_result; own &= own - 1) merge(start + j * 32 + count_bits(~own & (own - 1)));
    }
  }
  if (ballot(!is_valid) != 0) {
    problem.report_index();
    if constexpr (is_floating<State>) result = splat<kLanes>(static_cast<State>(not_a_number()));
  }
  if (has_result) finish(problem, result, problem.fetch(batch, i), batch, i);
}

}  // namespace ingot
