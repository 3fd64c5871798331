#pragma once

#include "arch/sm90_wgmma_any.cuh"
#include "common/tiles_sm90.cuh"
#include "matmul/halo.cuh"

namespace ingot {

// As in halo_sm80.cuh.
struct HopperHaloCores {
  static INGOT_DEVICE void publish_copies() { fence_async_shared(); }

  template <class Sum, int kBlocks, int kSums>
  static INGOT_DEVICE void settle(Sum (&sums)[kBlocks][kSums]) {
    wgmma_wait<0>();
    INGOT_UNROLL
    for (int block = 0; block < kBlocks; ++block) pin_registers(sums[block]);
  }

  template <int kFilters>
  static INGOT_DEVICE u64 locate(u32 weights) {
    return describe_unswizzled<kFilters>(weights);
  }

  template <class Element, class Sum, int kBlocks, int kSums>
  static INGOT_DEVICE void multiply(Sum (&sums)[kBlocks][kSums], const u32 (&pixels)[kBlocks][4], u64 weights,
                                    int skipped) {
    wgmma_fence();
    INGOT_UNROLL
    for (int block = 0; block < kBlocks; ++block)
      held_wgmma<Element>(sums[block], pixels[block], moved(weights, skipped), true);
    wgmma_commit();
    wgmma_wait<1>();
  }
};

template <class Config, class Problem>
INGOT_DEVICE void halo_convolution(const Problem& problem) {
  convolve_halos<HopperHaloCores, Config>(problem);
}

}  // namespace ingot
