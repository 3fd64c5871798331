// A linear layer of up to 16 rows, whose time is that of reading its weights. They go straight from memory
// into mma's left operand, 16 bytes to a lane. The warps of a block share k, and their sums are added in a
// fixed order.
#pragma once

#include "arch/sm80.cuh"
#include "common/epilogue.cuh"

namespace ingot {

template <class Config, class Problem>
INGOT_DEVICE void few_rows(const Problem& problem) {
  using Index = typename Problem::Index;
  using Chunk = Vec<u32, 4>;
  constexpr u32 kWarps = Config::threads / 32, kBlocks = Config::columns / 16, kRowBlocks = Config::rows / 8;
  constexpr u32 kWarpDepth = Config::held * 32;  // four lanes load 32 of k at a time
  const u32 lane = thread_index() % 32, warp = thread_index() / 32;
  const Index first_column = static_cast<Index>(block_index()) * Config::columns;
  // The order along k does not matter to a sum, so a lane's 8 neighbours stand for its share of two products.
  const auto chunk = [&](auto load, Index k) {
    return k < problem.k() ? __builtin_bit_cast(Chunk, load(k)) : Chunk{};
  };
  Chunk weights[Config::held][2 * kBlocks];
  const auto load_weights = [&](int i, Index k) {
    INGOT_UNROLL
    for (u32 j = 0; j < 2 * kBlocks; ++j) {
      const Index column = smaller<Index>(first_column + j * 8 + lane / 4, problem.n() - 1);
      weights[i][j] = chunk([&](Index at) { return problem.b(0, column, at); }, k);
    }
  };
  const Index start = warp * kWarpDepth + lane % 4 * 8;
  let_later_kernels_start();
  INGOT_UNROLL
  for (int i = 0; i < Config::held; ++i) load_weights(i, start + i * 32);
  wait_for_earlier_kernels();

  float sums[kBlocks][kRowBlocks][4] = {};
  INGOT_ROLLED
  for (Index k = start; k - lane % 4 * 8 < problem.k(); k += kWarps * kWarpDepth) {
    Chunk inputs[Config::held][kRowBlocks];
    INGOT_UNROLL
    for (int i = 0; i < Config::held * kRowBlocks; ++i) {
      const Index row = smaller<Index>(i % kRowBlocks * 8 + lane / 4, problem.m() - 1);
      inputs[i / kRowBlocks][i % kRowBlocks] =
          chunk([&](Index at) { return problem.a(0, row, at); }, k + i / kRowBlocks * 32);
    }
    INGOT_UNROLL
    for (int i = 0; i < Config::held; ++i) {
      INGOT_UNROLL
      for (u32 j = 0; j < 2 * kBlocks * kRowBlocks; ++j) {
        const u32 word = j % 2 * 2, block = j / 2 % kBlocks, rows = j / 2 / kBlocks;
        const Chunk &upper = weights[i][2 * block], &lower = weights[i][2 * block + 1],
                    &input = inputs[i][rows];
        const u32 left[4] = {upper.lane[word], lower.lane[word], upper.lane[word + 1], lower.lane[word + 1]};
        mma<typename Config::Half>(sums[block][rows], left, input.lane[word], input.lane[word + 1]);
      }
      load_weights(i, k + kWarps * kWarpDepth + i * 32);
    }
  }

  auto* shared = reinterpret_cast<float*>(shared_memory());  // [warps, rows, columns]
  INGOT_UNROLL
  for (u32 i = 0; i < kBlocks * kRowBlocks * 4; ++i) {
    const u32 block = i / 4 % kBlocks, rows = i / 4 / kBlocks;
    shared[(warp * Config::rows + rows * 8 + lane % 4 * 2 + i % 2) * Config::columns + block * 16 +
           i / 2 % 2 * 8 + lane / 4] = sums[block][rows][i % 4];
  }
  sync_block();
  for (u32 i = thread_index(); i < problem.m() * Config::columns; i += Config::threads) {
    const Index row = i / Config::columns, column = first_column + i % Config::columns;
    if (column >= problem.n()) continue;
    float sum = 0;
    INGOT_UNROLL
    for (u32 other = 0; other < kWarps; ++other) sum += shared[other * Config::rows * Config::columns + i];
    finish(problem, splat<1>(sum), problem.fetch(0, row, column), 0, row, column);
  }
}

}  // namespace ingot
