#pragma once

#include "arch/sm90_wgmma_held.cuh"
#include "common/tiles_sm90.cuh"
#include "matmul/halo.cuh"

namespace ingot {

// As in halo_sm80.cuh.
struct HopperHaloCores {
  static INGOT_DEVICE void publish_copies() { fence_async_shared(); }

  template <int kBlocks, int kSums>
  static INGOT_DEVICE void settle(float (&sums)[kBlocks][kSums]) {
    wgmma_wait<0>();
    INGOT_UNROLL
    for (int block = 0; block < kBlocks; ++block) pin_registers(sums[block]);
  }

  template <int kFilters>
  static INGOT_DEVICE u64 locate(u32 weights) {
    return describe_unswizzled<kFilters>(weights);
  }

  template <class Half, int kBlocks, int kSums>
  static INGOT_DEVICE void multiply(float (&sums)[kBlocks][kSums], const u32 (&pixels)[kBlocks][4],
                                    u64 weights, int skipped) {
    wgmma_fence();
    INGOT_UNROLL
    for (int block = 0; block < kBlocks; ++block)
      wgmma<Half, false>(sums[block], pixels[block], moved(weights, skipped), true);
    wgmma_commit();
    wgmma_wait<1>();
  }
};

template <class Config, class Problem>
INGOT_DEVICE void halo_convolution(const Problem& problem) {
  HaloConvolution<HopperHaloCores, Config, Problem>(problem).run();
}

}  // namespace ingot
