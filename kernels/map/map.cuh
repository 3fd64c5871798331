// Kernels in which each thread makes one vector of results: pointwise chains, gathers, padding and windows.
#pragma once

#include "common/epilogue.cuh"

namespace ingot {

// `problem.value(i)` gives what the epilogue starts from. Threads take the elements in order, or else in that
// of `problem.element_at`.
template <class Config, class Problem>
INGOT_DEVICE void map(const Problem& problem) {
  using Index = typename Problem::Index;
  let_later_kernels_start();
  Index i = (static_cast<Index>(block_index()) * Config::threads + thread_index()) * Problem::lanes;
  wait_for_earlier_kernels();
  if (i >= problem.live()) return;
  if constexpr (requires { problem.element_at(i); }) i = problem.element_at(i);
  const auto fetched = problem.fetch(i);
  finish(problem, problem.value(i), fetched, i);
}

}  // namespace ingot
