#pragma once

#include "matmul/halo.cuh"

namespace ingot {

struct AmpereHaloCores {
  // Each thread calls it between the wait for its copies and the block's barrier.
  static INGOT_DEVICE void publish_copies() {}

  // Before and after a run of multiplications.
  template <class Sums>
  static INGOT_DEVICE void settle(Sums& /*sums*/) {}

  // Weights that lie as [chunk, filter], in the form that `multiply` takes.
  template <int kFilters>
  static INGOT_DEVICE u32 locate(u32 weights) {
    return weights + (thread_index() % 32 / 16 * kFilters + thread_index() % 16) * 16;
  }

  // It takes two chunks of each filter, after `skipped` chunks in all.
  template <class Half, int kBlocks, int kSums>
  static INGOT_DEVICE void multiply(float (&sums)[kBlocks][kSums], const u32 (&pixels)[kBlocks][4],
                                    u32 weights, int skipped) {
    INGOT_UNROLL
    for (int filter = 0; filter < 2 * kSums; filter += 16) {
      u32 b[4];
      load_matrices(b, weights + (skipped + filter) * 16);
      INGOT_UNROLL
      for (int i = 0; i < 2 * kBlocks; ++i)
        mma<Half>(sums[i / 2] + filter / 2 + i % 2 * 4, pixels[i / 2], b[i % 2], b[i % 2 + 2]);
    }
  }
};

template <class Config, class Problem>
INGOT_DEVICE void halo_convolution(const Problem& problem) {
  convolve_halos<AmpereHaloCores, Config>(problem);
}

}  // namespace ingot
