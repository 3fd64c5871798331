// Operands of mma in registers. Halves and floats share one layout, counted in bytes.
#pragma once

#include "arch/sm80.cuh"
#include "scalar.cuh"

namespace ingot {

// 16 rows of 32 bytes, as load_matrices gives them from `fragment_row` and `fragment_byte`.
// Under tf32x3, `rest` holds what rounding to tf32 took from each number.
template <class Config>
struct Fragment {
  u32 main[4], rest[4];

  INGOT_DEVICE void load(u32 address) {
    load_matrices(main, address);
    if constexpr (!is_half<typename Config::Element>) {
      INGOT_UNROLL
      for (int i = 0; i < 4; ++i) set(i, float_from_bits(main[i]));
    }
  }

  INGOT_DEVICE void set(int i, float value) {
    main[i] = to_tf32(value);
    if constexpr (Config::tf32x3) rest[i] = to_tf32(value - float_from_bits(main[i]));
  }
};

INGOT_DEVICE u32 fragment_row(u32 lane) { return lane % 16; }
INGOT_DEVICE u32 fragment_byte(u32 lane) { return lane / 16 * 16; }

// sums[16, 16] += a b'. A thread's eight sums lie as in wgmma: element i is in row i / 2 % 2 * 8 + lane / 4
// and column i / 4 * 8 + lane % 4 * 2 + i % 2.
template <class Config>
INGOT_DEVICE void multiply_fragments(float* sums, const Fragment<Config>& a, const Fragment<Config>& b) {
  using Element = typename Config::Element;
  INGOT_UNROLL
  for (int half = 0; half < 2; ++half) {
    if constexpr (Config::tf32x3) {
      // Tensor cores truncate as they add, so the running sum is kept out of them.
      float part[4] = {};
      mma<Element>(part, a.rest, b.main[half], b.main[half + 2]);
      mma<Element>(part, a.main, b.rest[half], b.rest[half + 2]);
      mma<Element>(part, a.main, b.main[half], b.main[half + 2]);
      INGOT_UNROLL
      for (int i = 0; i < 4; ++i) sums[half * 4 + i] += part[i];
    } else {
      mma<Element>(sums + half * 4, a.main, b.main[half], b.main[half + 2]);
    }
  }
}

// How many of the 16 bytes from element `at` on lie before element `end`.
template <class Element, class Index>
INGOT_DEVICE u32 bytes_before(Index at, Index end) {
  return at < end ? static_cast<u32>(smaller<Index>((end - at) * sizeof(Element), 16)) : 0;
}

}  // namespace ingot
