#pragma once

#include "common/cores_sm80.cuh"
#include "matmul/tiled.cuh"

namespace ingot {

template <class Config, class Problem>
INGOT_DEVICE void matmul(const Problem& problem) {
  tiled_matmul<AmpereCores<Config>, Config>(problem);
}

}  // namespace ingot
