// The emulator's version of kernels/arch/sm90_wgmma.cuh, which documents these functions.
#pragma once

#include "arch/device.cuh"

namespace ingot {

using emulator::wgmma_commit;
using emulator::wgmma_fence;

template <int kPending>
void wgmma_wait() {
  emulator::wgmma_wait(kPending);
}

template <class Sum, int kCount>
void pin_registers(Sum (&/*values*/)[kCount]) {}

template <class Half, bool kTransposeB, int kCount>
void wgmma(float (&d)[kCount], u64 a, u64 b, bool accumulate) {
  emulator::wgmma({d, 2 * kCount, nullptr, a, b, emulator::operands_of<Half>, kTransposeB, accumulate});
}

template <class Half, bool kTransposeB, int kCount>
void wgmma(float (&d)[kCount], const u32 (&a)[4], u64 b, bool accumulate) {
  emulator::wgmma({d, 2 * kCount, a, 0, b, emulator::operands_of<Half>, kTransposeB, accumulate});
}

}  // namespace ingot
