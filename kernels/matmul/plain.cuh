// Matmul and convolution for any type and any strides: what the faster kernels leave.
#pragma once

#include "common/epilogue.cuh"
#include "window/window.cuh"

namespace ingot {

// 256 threads make a square tile, each a `Config::share` x `Config::share` part of it.
template <class Config, class Problem>
INGOT_DEVICE void plain_matmul(const Problem& problem) {
  using Index = typename Problem::Index;
  using Number = typename Config::Number;
  constexpr int kShare = Config::share, kTile = 16 * kShare, kDepth = 16;
  struct Shared {
    Number a[kDepth][kTile + 1], b[kDepth][kTile + 1];  // the spare column spreads the stores over banks
  };
  Shared& shared = *reinterpret_cast<Shared*>(shared_memory());

  const Index tiles_m = blocks_of<Index>(problem.m(), kTile), tiles_n = blocks_of<Index>(problem.n(), kTile);
  const Index batch = block_index() / tiles_n / tiles_m;
  const Index m0 = block_index() / tiles_n % tiles_m * kTile, n0 = block_index() % tiles_n * kTile;
  const u32 x = thread_index() % 16, y = thread_index() / 16;
  let_later_kernels_start();
  wait_for_earlier_kernels();

  Number sums[kShare][kShare] = {};
  for (Index k0 = 0; k0 < problem.k(); k0 += kDepth) {
    const Index k = k0 + x;
    INGOT_UNROLL
    for (u32 i = 0; i < kShare; ++i) {
      const u32 row = y + 16 * i;
      const bool has_a = k < problem.k() && m0 + row < problem.m(),
                 has_b = k < problem.k() && n0 + row < problem.n();
      shared.a[x][row] = has_a ? static_cast<Number>(widen(problem.a(batch, m0 + row, k).lane[0])) : 0;
      shared.b[x][row] = has_b ? static_cast<Number>(widen(problem.b(batch, n0 + row, k).lane[0])) : 0;
    }
    sync_block();
    // Each slab is summed by itself first, so that rounding error grows more slowly with k.
    Number slab[kShare][kShare] = {};
    INGOT_UNROLL
    for (int depth = 0; depth < kDepth; ++depth) {
      INGOT_UNROLL
      for (int i = 0; i < kShare * kShare; ++i) {
        slab[i / kShare][i % kShare] +=
            shared.a[depth][y + i / kShare * 16] * shared.b[depth][x + i % kShare * 16];
      }
    }
    INGOT_UNROLL
    for (int i = 0; i < kShare * kShare; ++i) sums[i / kShare][i % kShare] += slab[i / kShare][i % kShare];
    sync_block();
  }

  INGOT_UNROLL
  for (int i = 0; i < kShare * kShare; ++i) {
    const Index m = m0 + y + i / kShare * 16, n = n0 + x + i % kShare * 16;
    if (m >= problem.m() || n >= problem.n()) continue;
    finish(problem, splat<1>(sums[i / kShare][i % kShare]), problem.fetch(batch, m, n), batch, m, n);
  }
}

}  // namespace ingot
