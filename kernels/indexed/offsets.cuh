// Checks the offsets of a packed tensor, so that the kernels after it can trust them.
#pragma once

#include "common/faults.cuh"
#include "common/reducers.cuh"

namespace ingot {

// One block. `problem.fault(previous, offset)` gives the code of what is wrong with a step, or 0. After a
// fault every offset is -1, so all sequences are empty.
template <class Config, class Problem>
INGOT_DEVICE void check_offsets(const Problem& problem) {
  using Index = typename Problem::Index;
  const auto offset = [&](Index i) -> i64 { return problem.offset(i).lane[0]; };
  let_later_kernels_start();
  wait_for_earlier_kernels();
  i64 fault = 0;
  for (Index i = thread_index(); i < problem.count(); i += Config::threads)
    fault = maximum(fault, problem.fault(offset(i == 0 ? 0 : i - 1), offset(i)));
  fault = combine_threads<Max<i64>, Config::threads>(fault);
  if (fault != 0 && thread_index() == 0) report_fault(problem.error_word(), fault);
  for (Index i = thread_index(); i < problem.count(); i += Config::threads)
    problem.write(i, splat<1>(fault == 0 ? offset(i) : -1));
}

}  // namespace ingot
