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

template <int kCount>
void pin_registers(float (&/*values*/)[kCount]) {}

template <class Half, bool kTransposeB, int kCount>
void wgmma(float (&d)[kCount], u64 a, u64 b, bool accumulate) {
  emulator::wgmma(
      {d, 2 * kCount, nullptr, a, b, is_same<Half, bf16>, kTransposeB, accumulate, is_same<Half, float>});
}

template <class Half, bool kTransposeB, int kCount>
void wgmma(float (&d)[kCount], const u32 (&a)[4], u64 b, bool accumulate) {
  emulator::wgmma(
      {d, 2 * kCount, a, 0, b, is_same<Half, bf16>, kTransposeB, accumulate, is_same<Half, float>});
}

}  // namespace ingot
