// Reduces each row of a [rows, length] view to one value. Rows of packed sequences differ in length.
#pragma once

#include "common/epilogue.cuh"
#include "common/reducers.cuh"

namespace ingot {

// A block's share of its rows: all of their length, or with `split`, one chunk.
template <class Config, class Problem>
struct Chunk {
  using Index = typename Problem::Index;
  Index group, index = 0, begin = 0, span = 0;  // `group` counts the blocks' sets of rows

  INGOT_DEVICE Chunk(const Problem& problem, Index block) : group(block) {
    if constexpr (Config::split)
      group = block / problem.chunks(), index = block % problem.chunks(), span = problem.span(),
      begin = index * span;
  }
  INGOT_DEVICE Index end_of(Index length) const {
    return Config::split ? smaller(length, begin + span) : length;
  }
};

template <class Problem, class Index>
INGOT_DEVICE Index position_of(const Problem& problem, Index row, Index at) {
  if constexpr (requires { problem.position(row, at); }) {
    return problem.position(row, at);
  } else {
    return at;
  }
}

// A team of threads shares a row. Neighbouring threads and lanes follow whichever axis is contiguous: the row
// itself, or with `across`, several rows side by side.
//
// Where the inputs are the results of chunks, the problem has `position(row, at)` or `whole_length()`.
template <class Config, class Problem>
INGOT_DEVICE void reduce(const Problem& problem) {
  using Index = typename Problem::Index;
  using Reducer = typename Config::Reducer;
  constexpr int kTeams = Config::threads / Config::team, kLoads = 4;
  constexpr int kRows = Config::across ? Problem::lanes : 1, kSpan = Problem::lanes / kRows;
  constexpr int kMemberStride = Config::across ? kTeams : 1;
  const u32 thread = thread_index();
  const u32 member = thread / kMemberStride % Config::team;
  const u32 team = Config::across ? thread % kTeams : thread / Config::team;
  const Chunk<Config, Problem> chunk(problem, block_index());
  const Index row = (chunk.group * kTeams + team) * kRows;
  let_later_kernels_start();
  wait_for_earlier_kernels();

  auto states = splat<kRows>(Reducer::identity());
  if (row < problem.rows()) {
    const Index end = chunk.end_of(problem.length(row));
    const auto add = [&](const auto& values, Index at) {
      const Index position = position_of(problem, row, at);
      INGOT_UNROLL
      for (int i = 0; i < Problem::lanes; ++i) {
        auto& state = states.lane[i % kRows];
        state = Reducer::combine(state, Reducer::lift(widen(values.lane[i]), position + i % kSpan));
      }
    };
    // Several loads at a time, since one for each thread cannot cover the latency of memory.
    constexpr Index kStep = Config::team * kSpan;
    Index at = chunk.begin + member * kSpan;
    for (; at + (kLoads - 1) * kStep < end; at += kLoads * kStep) {
      const auto loaded = each_lane<kLoads>([&](int i) { return problem.input(row, at + i * kStep); });
      INGOT_UNROLL
      for (int i = 0; i < kLoads; ++i) add(loaded.lane[i], at + i * kStep);
    }
    for (; at < end; at += kStep) add(problem.input(row, at), at);
  }

  auto* shared = reinterpret_cast<decltype(states)*>(shared_memory());
  for (u32 half = Config::team / 2; half > 0; half /= 2) {
    if (member >= half && member < 2 * half) shared[thread] = states;
    sync_block();
    if (member >= half) continue;
    const auto other = shared[thread + half * kMemberStride];
    INGOT_UNROLL
    for (int i = 0; i < kRows; ++i) states.lane[i] = Reducer::combine(states.lane[i], other.lane[i]);
  }
  if (member != 0 || row >= problem.rows()) return;
  Index length = problem.length(row);
  if constexpr (requires { problem.whole_length(); }) length = problem.whole_length();
  const auto results = each_lane<kRows>([&](int i) { return Reducer::result(states.lane[i], length); });
  if constexpr (Config::split) {
    finish(problem, results, problem.fetch(chunk.index, row), chunk.index, row);
  } else {
    finish(problem, results, problem.fetch(row), row);
  }
}

}  // namespace ingot
