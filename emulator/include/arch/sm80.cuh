// The emulator's version of kernels/arch/sm80.cuh, which documents these functions.
#pragma once

#include "arch/device.cuh"

namespace ingot {

using emulator::commit_copies;
using emulator::copy_async;
using emulator::shared_address;

template <int kPending>
void wait_for_copies() {
  emulator::wait_for_copies(kPending);
}

inline void load_matrices(u32 (&values)[4], u32 row) { emulator::load_matrices(values, row); }
inline void load_matrices_transposed(u32 (&values)[4], u32 row) {
  emulator::load_matrices_transposed(values, row);
}

inline u32 to_tf32(float value) {
  const u32 bits = __builtin_bit_cast(u32, value);
  return value != value ? 0x7fffe000U : (bits + 0x1000U) & ~0x1fffU;
}

template <class Element>
void mma(float* d, const u32 (&a)[4], u32 b0, u32 b1) {
  const u32 b[] = {b0, b1};
  emulator::mma(d, a, b, emulator::operands_of<Element>);
}

}  // namespace ingot
