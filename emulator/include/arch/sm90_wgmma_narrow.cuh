// The emulator's version of kernels/arch/sm90_wgmma_narrow.cuh, which documents this function.
#pragma once

#include "arch/sm90_wgmma.cuh"

namespace ingot {

template <class Narrow, int kCount>
void narrow_wgmma(typename Accumulator<Narrow>::Type (&d)[kCount], u64 a, u64 b, bool accumulate) {
  emulator::wgmma({d, 2 * kCount, nullptr, a, b, emulator::operands_of<Narrow>, false, accumulate});
}

}  // namespace ingot
