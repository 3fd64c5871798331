// A running reduction along each row of a [rows, length] view. With `split`, a row is cut into chunks, and
// each starts from the totals of those before it, which `reduce` has stored.
#pragma once

#include "reduce/reduce.cuh"

namespace ingot {

// By a team that is one warp or the whole block. In each turn a thread takes `held` neighbouring vectors.
template <class Config, class Problem>
INGOT_DEVICE void scan(const Problem& problem) {
  using Index = typename Problem::Index;
  using Reducer = typename Config::Reducer;
  using State = typename Reducer::State;
  constexpr int kLanes = Problem::lanes;
  const Chunk<Config, Problem> chunk(problem, block_index());
  const Index row = chunk.group * (Config::threads / Config::team) + thread_index() / Config::team;
  const u32 member = thread_index() % Config::team;
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (row >= problem.rows()) return;

  State carry = Reducer::identity();
  if constexpr (Config::split) {
    for (Index earlier = member; earlier < chunk.index; earlier += Config::team)
      carry = Reducer::combine(carry, problem.totals(row, earlier).lane[0]);
    carry = combine_threads<Reducer, Config::team>(carry);
  }
  const Index end = chunk.end_of(problem.length());
  for (Index turn = chunk.begin; turn < end; turn += Config::team * Config::held * kLanes) {
    const Index first = turn + member * Config::held * kLanes;
    State own = Reducer::identity();
    const auto prefixes = each_lane<Config::held>([&](Index i) {
      const bool is_inside = first + i * kLanes < end;
      const auto values = problem.input(row, is_inside ? first + i * kLanes : turn);
      return each_lane<kLanes>([&](int j) {
        return own = is_inside ? Reducer::combine(own, static_cast<State>(widen(values.lane[j]))) : own;
      });
    });
    const auto scanned = scan_threads<Reducer, Config::team>(own);
    const State before = Reducer::combine(carry, scanned.before);
    INGOT_UNROLL
    for (int i = 0; i < Config::held; ++i) {
      const Index at = first + i * kLanes;
      const auto results =
          each_lane<kLanes>([&](int j) { return Reducer::combine(before, prefixes.lane[i].lane[j]); });
      if (at < end) finish(problem, results, problem.fetch(row, at), row, at);
    }
    carry = Reducer::combine(carry, scanned.total);
  }
}

// For rows that lie side by side. A thread walks along a vector of them, and loads `held` vectors at a time.
template <class Config, class Problem>
INGOT_DEVICE void scan_across(const Problem& problem) {
  using Index = typename Problem::Index;
  using Reducer = typename Config::Reducer;
  constexpr int kLanes = Problem::lanes;
  const Chunk<Config, Problem> chunk(problem, block_index());
  const Index row = (chunk.group * Config::threads + thread_index()) * kLanes;
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (row >= problem.rows()) return;

  auto states = splat<kLanes>(Reducer::identity());
  const auto add = [&](const auto& values) {
    INGOT_UNROLL
    for (int j = 0; j < kLanes; ++j)
      states.lane[j] =
          Reducer::combine(states.lane[j], static_cast<typename Reducer::State>(widen(values.lane[j])));
  };
  if constexpr (Config::split) {
    for (Index earlier = 0; earlier < chunk.index; ++earlier) add(problem.totals(row, earlier));
  }
  const Index end = chunk.end_of(problem.length());
  for (Index first = chunk.begin; first < end; first += Config::held) {
    const auto values =
        each_lane<Config::held>([&](Index i) { return problem.input(row, smaller(first + i, end - 1)); });
    INGOT_UNROLL
    for (int i = 0; i < Config::held; ++i) {
      add(values.lane[i]);
      if (first + i < end) finish(problem, states, problem.fetch(first + i, row), first + i, row);
    }
  }
}

}  // namespace ingot
