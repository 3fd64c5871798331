// tf32x3 in the Hopper matmul's main loop. wgmma truncates a float to tf32 by itself, so a stage's floats are
// their own high parts. Consumers find the rests of a in registers, and spare warps write those of b.
#pragma once

#include "arch/sm90_wgmma_held.cuh"
#include "matmul/sm90.cuh"

namespace ingot {

// It has the sign of its number, and is 0 only if that is. So times an infinity it gives no false NaN.
INGOT_DEVICE u32 rest_of(u32 bits) {
  constexpr float kNegligible = 0x1p-30F;
  const float value = float_from_bits(bits), rest = value - float_from_bits(bits & 0xffffe000U);
  return __builtin_bit_cast(u32, fabs(rest) > 0 ? rest : value * kNegligible);
}

// `thread` counts from 0 among the splitting threads.
template <class Config>
INGOT_DEVICE void split_stages(const TileScheduler<Config>& scheduler, u32 thread) {
  constexpr MatmulLayout kLayout = Config::layout;
  const u32 shared = shared_address(shared_memory());
  RingPosition<kLayout.stages> ring;
  INGOT_ROLLED
  for (u32 left = scheduler.first_unit < scheduler.units ? scheduler.all_k_tiles() : 0; left > 0;
       --left, ring.advance()) {
    auto* b =
        reinterpret_cast<Vec<u32, 4>*>(shared_memory() + ring.stage * kLayout.stage_bytes + kLayout.a_bytes);
    constexpr u32 kChunks = kLayout.b_bytes / 16, kTogether = 4;
    barrier_wait(shared + kLayout.full_at + 8 * ring.stage, ring.parity);
    INGOT_UNROLL
    for (u32 first = 0; first < kChunks; first += kTogether * kLayout.splitting_threads) {
      Vec<u32, 4> chunks[kTogether] = {};
      const auto for_each_chunk = [&](auto function) {
        INGOT_UNROLL
        for (u32 i = 0, at = first; i < kTogether && at < kChunks; ++i, at += kLayout.splitting_threads) {
          if (at + kLayout.splitting_threads <= kChunks || at + thread < kChunks)
            function(chunks[i], at + thread);
        }
      };
      for_each_chunk([&](Vec<u32, 4>& chunk, u32 at) { chunk = b[at]; });
      for_each_chunk([&](const Vec<u32, 4>& chunk, u32 at) {
        b[kChunks + at] = each_lane<4>([&](int i) { return rest_of(chunk.lane[i]); });
      });
    }
    fence_async_shared();
    barrier_arrive(shared + kLayout.split_at + 8 * ring.stage);
  }
}

// `rows` are the warp's 16 of a. Tensor cores truncate as they add, so the small products go first, and the
// running sum is kept out of them.
template <int kDepths, int kSums>
INGOT_DEVICE void multiply_split(float (&sums)[kSums], u32 rows, u32 b, u32 lane, bool accumulate) {
  u32 high[kDepths][4], rest[kDepths][4];
  INGOT_UNROLL
  for (int k = 0; k < kDepths; ++k) {
    load_matrices(high[k], block_address<kPanelWidth>(rows, lane, k * 16));
    INGOT_UNROLL
    for (int i = 0; i < 4; ++i) rest[k][i] = rest_of(high[k][i]);
  }
  const u64 b_high = describe(b), b_rest = describe(b + 2 * kSums * kRowBytes);
  float part[kSums];
  wgmma_fence();
  INGOT_UNROLL
  for (int k = 0; k < kDepths; ++k) {
    wgmma<float, false>(part, high[k], b_rest + k * kNextColumns, k > 0);
    wgmma<float, false>(part, rest[k], b_high + k * kNextColumns, true);
  }
  INGOT_UNROLL
  for (int k = 0; k < kDepths; ++k) wgmma<float, false>(part, high[k], b_high + k * kNextColumns, true);
  wgmma_commit();
  if (!accumulate) {
    INGOT_UNROLL
    for (float& sum : sums) sum = 0;
  }
  wgmma_wait<0>();
  pin_registers(part);
  INGOT_UNROLL
  for (int i = 0; i < kSums; ++i) sums[i] += part[i];
}

}  // namespace ingot
