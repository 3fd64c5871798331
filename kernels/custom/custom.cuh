// Runs a user's kernel, which may call whatever this includes.
#pragma once

#include "common/reducers.cuh"

namespace ingot {

template <class Config, class Problem>
INGOT_DEVICE void custom(const Problem& problem) {
  let_later_kernels_start();
  wait_for_earlier_kernels();
  problem.run();
}

}  // namespace ingot
