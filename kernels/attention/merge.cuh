// With few queries, several blocks share the keys of one head, and a second kernel merges what they leave:
// for each query its sums, and in the columns from Problem::statistics on its greatest score and total
// weight.
#pragma once

#include "attention/sequence.cuh"
#include "map/map.cuh"

namespace ingot {

// `scale` turns a difference of greatest scores into an exponent.
template <class Config, class Problem, class Index>
INGOT_DEVICE auto merge_splits(const Problem& problem, float scale, Index matrix, Index query, Index column) {
  const Index first = matrix * problem.splits(), end = first + problem.splits();
  float top = -infinity(), total = 0;
  for (Index part = first; part < end; ++part)
    top = fmax(top, problem.pair(part, 0, query, Problem::statistics).lane[0]);
  auto sums = splat<Problem::lanes>(0.0F);
  for (Index part = first; part < end; ++part) {
    const auto statistics = problem.pair(part, 0, query, Problem::statistics);
    const auto values = problem.sums(part, 0, query, column);
    const float weight = exp((statistics.lane[0] - (top == -infinity() ? 0 : top)) * scale);
    total += weight * statistics.lane[1];
    INGOT_UNROLL
    for (int i = 0; i < Problem::lanes; ++i) sums.lane[i] += without_nan<Config>(weight) * values.lane[i];
  }
  const float normalizer = total == 0 && Config::zeroes_hidden ? 0 : without_nan<Config>(1 / total);
  return each_lane<Problem::lanes>([&](int i) { return sums.lane[i] * normalizer; });
}

}  // namespace ingot
