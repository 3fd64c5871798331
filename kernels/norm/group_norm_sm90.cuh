// How the blocks of a cluster pool their moments for group_norm_held.cuh.
#pragma once

#include "arch/sm90.cuh"
#include "norm/group_norm_held.cuh"

namespace ingot {

// Shared memory starts with a barrier, and then has 16 bytes for each group from each block.
template <int kSize>
struct MomentCluster {
  static constexpr int size = kSize;

  static INGOT_DEVICE void start(u32 groups) {
    if (thread_index() == 0) {
      barrier_init(shared_address(shared_memory()), 1);
      fence_barrier_init();
    }
    sync_cluster();
    if (thread_index() == 0) barrier_expect(shared_address(shared_memory()), 16 * kSize * groups);
  }

  // One thread for each group calls it, and gets the mean and variance. Every block adds in the same order.
  static INGOT_DEVICE Vec<float, 2> merge(u32 group, float count, float mean, float squares) {
    const u32 barrier = shared_address(shared_memory()), inbox = 16 * (1 + group * kSize);
    INGOT_UNROLL
    for (u32 rank = 0; rank < kSize; ++rank) {
      send(address_in_block(barrier + inbox + 16 * (block_index() % kSize), rank),
           address_in_block(barrier, rank), count, mean, squares, 0);
    }
    barrier_wait(barrier, 0);
    const auto parts = each_lane<kSize>(
        [&](int rank) { return reinterpret_cast<const Vec<float, 4>*>(shared_memory() + inbox)[rank]; });
    float all = 0, sum = 0, spread = 0;
    INGOT_UNROLL
    for (const auto& part : parts.lane) all += part.lane[0], sum += part.lane[0] * part.lane[1];
    const float middle = sum / all;
    INGOT_UNROLL
    for (const auto& part : parts.lane)
      spread += part.lane[2] + part.lane[0] * (part.lane[1] - middle) * (part.lane[1] - middle);
    return {middle, spread / all};
  }
};

}  // namespace ingot
