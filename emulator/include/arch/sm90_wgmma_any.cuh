// The emulator's version of kernels/arch/sm90_wgmma_any.cuh, which documents this function.
#pragma once

#include "arch/sm90_wgmma.cuh"

namespace ingot {

template <class Element, int kCount>
void held_wgmma(typename Accumulator<Element>::Type (&d)[kCount], const u32 (&a)[4], u64 b, bool accumulate) {
  emulator::wgmma({d, 2 * kCount, a, 0, b, emulator::operands_of<Element>, false, accumulate});
}

}  // namespace ingot
