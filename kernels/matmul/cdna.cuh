#pragma once

#include "common/cores_cdna.cuh"
#include "matmul/tiled.cuh"

namespace ingot {

template <class Config, class Problem>
INGOT_DEVICE void matmul(const Problem& problem) {
  tiled_matmul<CdnaCores<Config>, Config>(problem);
}

}  // namespace ingot
