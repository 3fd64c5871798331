// Replaces slices of a tensor where it lies. Updates and tensor are [outer, slices, inner].
#pragma once

#include "common/faults.cuh"

namespace ingot {

template <class Config, class Problem>
INGOT_DEVICE void overwrite(const Problem& problem) {
  using Index = typename Problem::Index;
  let_later_kernels_start();
  const Index i = (static_cast<Index>(block_index()) * Config::threads + thread_index()) * Problem::lanes;
  wait_for_earlier_kernels();
  if (i >= problem.elements()) return;
  const Index inner = i % problem.inner(), slice = i / problem.inner() % problem.slices(),
              outer = i / problem.inner() / problem.slices();
  const auto values = widen_lanes(problem.update(outer, slice, inner));
  bool is_valid = true;
  const Index place = problem.place_of(slice, is_valid);
  if constexpr (!Config::has_distinct_indices) {
    // A fault stays, and otherwise the last update does.
    for (Index other = 0; other < problem.slices() && is_valid; ++other) {
      bool is_in_range = true;
      if (problem.place_of(other, is_in_range) == place && (other > slice || !is_in_range)) return;
    }
  }
  problem.write(outer, place, inner,
                each_lane<Problem::lanes>([&](int j) { return is_valid ? values.lane[j] : not_a_number(); }));
}

}  // namespace ingot
