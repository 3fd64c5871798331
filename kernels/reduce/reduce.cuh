// Reduces each row of a [rows, length] view to one value. Rows of packed sequences differ in length.
#pragma once

#include "common/epilogue.cuh"
#include "common/reducers.cuh"

namespace ingot {

// A team of threads shares a row. Neighbouring threads and lanes follow whichever axis is contiguous: the row
// itself, or with `across`, several rows side by side.
template <class Config, class Problem>
INGOT_DEVICE void reduce(const Problem& problem) {
  using Index = typename Problem::Index;
  using Reducer = typename Config::Reducer;
  constexpr int kTeams = Config::threads / Config::team;
  constexpr int kRows = Config::across ? Problem::lanes : 1, kSpan = Problem::lanes / kRows;
  constexpr int kMemberStride = Config::across ? kTeams : 1;
  const u32 thread = thread_index();
  const u32 member = thread / kMemberStride % Config::team;
  const u32 team = Config::across ? thread % kTeams : thread / Config::team;
  const Index row = (static_cast<Index>(block_index()) * kTeams + team) * kRows;
  let_later_kernels_start();
  wait_for_earlier_kernels();

  auto states = splat<kRows>(Reducer::identity());
  if (row < problem.rows()) {
    const Index length = problem.length(row);
    for (Index at = member * kSpan; at < length; at += Config::team * kSpan) {
      const auto values = problem.input(row, at);
      INGOT_UNROLL
      for (int i = 0; i < Problem::lanes; ++i) {
        auto& state = states.lane[i % kRows];
        state = Reducer::combine(state, Reducer::lift(widen(values.lane[i]), at + i % kSpan));
      }
    }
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
  const auto results =
      each_lane<kRows>([&](int i) { return Reducer::result(states.lane[i], problem.length(row)); });
  finish(problem, results, problem.fetch(row), row);
}

// A running reduction along each row, by a team that is one warp or the whole block. In each turn a thread
// takes `held` neighbouring elements.
template <class Config, class Problem>
INGOT_DEVICE void scan(const Problem& problem) {
  using Index = typename Problem::Index;
  using Reducer = typename Config::Reducer;
  using State = typename Reducer::State;
  const Index row =
      static_cast<Index>(block_index()) * (Config::threads / Config::team) + thread_index() / Config::team;
  const u32 member = thread_index() % Config::team;
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (row >= problem.rows()) return;

  State carry = Reducer::identity();
  for (Index turn = 0; turn < problem.length(); turn += Config::team * Config::held) {
    const Index first = turn + member * Config::held;
    State own = Reducer::identity();
    const auto prefixes = each_lane<Config::held>([&](Index i) {
      if (first + i < problem.length())
        own = Reducer::combine(own, static_cast<State>(widen(problem.input(row, first + i).lane[0])));
      return own;
    });
    const auto [before, total] = scan_threads<Reducer, Config::team>(own);
    INGOT_UNROLL
    for (int i = 0; i < Config::held; ++i) {
      const Index at = first + i;
      const State value = Reducer::combine(Reducer::combine(carry, before), prefixes.lane[i]);
      if (at < problem.length()) finish(problem, splat<1>(value), problem.fetch(row, at), row, at);
    }
    carry = Reducer::combine(carry, total);
  }
}

}  // namespace ingot
