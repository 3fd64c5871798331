// Values for `map` that combine the elements that indices pick.
#pragma once

#include "common/reducers.cuh"
#include "map/map.cuh"

namespace ingot {

// A weighted sum over taps. Lanes share their indices and weights, which is why images are channels last.
template <class Number, class Problem, class Index>
INGOT_DEVICE auto blend(const Problem& problem, Index outer, Index inner) {
  auto sum = splat<Problem::lanes>(Number{0});
  for (Index tap = 0; tap < problem.taps(); ++tap) {
    // Without a branch around the sum, all taps load at once.
    const bool is_inside = problem.is_inside(outer, tap);
    const Number weight = widen(problem.weight(outer, tap).lane[0]);
    decltype(problem.picked(outer, tap, inner)) values{};
    if (is_inside) values = problem.picked(outer, tap, inner);
    add_scaled(sum, values, is_inside ? weight : 0);
  }
  return sum;
}

// The reducer of a scatter that keeps the last update.
template <class T>
struct Assign {
  using State = T;
  static INGOT_DEVICE T combine(T /*old*/, T update) { return update; }
};

// Each result looks its own updates up among the sorted ones. So it needs no atomics, and the order is fixed.
template <class Reducer, class Problem, class Index>
INGOT_DEVICE auto scatter(const Problem& problem, Index batch, Index row, Index column) {
  using State = typename Reducer::State;
  const auto widened = [](const auto& values) {
    return each_lane<Problem::lanes>([&](int i) { return static_cast<State>(widen(values.lane[i])); });
  };
  const auto update = [&](Index at) {
    return widened(problem.update(batch, static_cast<Index>(problem.order(batch, at).lane[0]), column));
  };
  const auto count_below = [&](i64 limit) {
    return count_leading<Index>(problem.updates(),
                                [&](Index at) { return problem.target(batch, at).lane[0] < limit; });
  };
  const auto is_own = [&](Index at) {
    return at < problem.updates() && problem.target(batch, at).lane[0] == static_cast<i64>(row);
  };
  if constexpr (is_same<Reducer, Assign<State>>) {
    const Index last = count_below(static_cast<i64>(row) + 1) - 1;
    return is_own(last) ? update(last) : widened(problem.data(batch, row, column));
  } else {
    auto result = widened(problem.data(batch, row, column));
    for (Index at = count_below(static_cast<i64>(row)); is_own(at); ++at) {
      const auto values = update(at);
      INGOT_UNROLL
      for (int i = 0; i < Problem::lanes; ++i)
        result.lane[i] = Reducer::combine(result.lane[i], values.lane[i]);
    }
    return result;
  }
}

}  // namespace ingot
