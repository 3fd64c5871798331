// Two narrow linear layers back to back, on Hopper. A block keeps the weights of both in shared memory. Each
// warpgroup takes 64 rows through a chunk of the hidden columns at a time: the first layer's results, rounded
// as if they were stored, are the second's operand as they lie in registers. Warpgroups never meet, so one's
// epilogue overlaps another's multiplications.
#pragma once

#include "arch/sm90_wgmma_held.cuh"
#include "common/epilogue.cuh"
#include "common/tiles_sm90.cuh"
#include "matmul/owned_filters.cuh"

namespace ingot {

template <class Config, class Problem>
class ChainedMatmuls {
  using Index = typename Problem::Index;
  using Half = typename Config::Half;
  using Owned = OwnedFilters<8>;
  using Chunk = Vec<u32, 4>;
  static constexpr int kDepth = blocks_of(Config::depth, 32) * 32, kWidth = blocks_of(Config::width, 32) * 32;
  static constexpr int kHidden = Config::hidden, kChunk = Config::chunk, kSecondAt = kDepth * kHidden * 2;
  static_assert(kHidden % kChunk == 0 && kSecondAt + kHidden * kWidth * 2 <= Config::shared_bytes);

 public:
  INGOT_DEVICE explicit ChainedMatmuls(const Problem& problem) : problem_(problem) {}

  INGOT_DEVICE void run() const {
    let_later_kernels_start();
    copy_weights<kHidden, Config::depth>(0, [&](u32 filter, u32 k) { return problem_.first(0, filter, k); });
    copy_weights<Config::width, kHidden>(kSecondAt,
                                         [&](u32 filter, u32 k) { return problem_.second(0, filter, k); });
    fence_async_shared();
    sync_block();
    wait_for_earlier_kernels();
    const Index tiles = blocks_of<Index>(problem_.m(), 64), warp = warp_uniform(thread_index() / 32);
    INGOT_ROLLED
    for (Index tile = warp / 4 * block_count() + block_index(); tile < tiles;
         tile += Config::threads / 128 * block_count())
      take_rows((problem_.backwards() ? tiles - 1 - tile : tile) * 64 + warp % 4 * 16 +
                thread_index() % 32 / 4);
  }

 private:
  // They lie as [k / 8, filter]. A lane holds 8 neighbours of each 32 along k, where wgmma expects four pairs
  // that are 8 apart, so the pairs of each 32 are transposed.
  template <int kFilters, int kLength, class Load>
  static INGOT_DEVICE void copy_weights(u32 to, Load load_chunk) {
    constexpr u32 kColumns = blocks_of(kFilters, 32) * 32, kAll = kColumns * blocks_of(kLength, 32) * 4,
                  kTogether = 8;
    INGOT_ROLLED
    for (u32 first = thread_index(); first < kAll; first += kTogether * Config::threads) {
      Chunk chunks[kTogether] = {};
      INGOT_UNROLL
      for (u32 j = 0, i = first; j < kTogether; ++j, i += Config::threads) {
        const u32 filter = Owned::in_column(i / 4 % kColumns), k = i / 4 / kColumns * 32 + i % 4 * 8;
        if (filter < kFilters && k < kLength) chunks[j] = __builtin_bit_cast(Chunk, load_chunk(filter, k));
      }
      INGOT_UNROLL
      for (u32 j = 0, i = first; j < kTogether; ++j, i += Config::threads) {
        u32* words = reinterpret_cast<u32*>(shared_memory() + to) + i / 4 / kColumns * 3 * 4 * kColumns + i;
        INGOT_UNROLL
        for (u32 pair = 0; pair < 4 && i < kAll; ++pair) words[pair * 4 * kColumns] = chunks[j].lane[pair];
      }
    }
  }

  // From the lane's 8 of 32 columns in one of its two rows.
  static INGOT_DEVICE void set_operands(u32 (*operands)[4], int row, const Chunk& chunk) {
    INGOT_UNROLL
    for (int pair = 0; pair < 4; ++pair) operands[pair / 2][pair % 2 * 2 + row] = chunk.lane[pair];
  }

  template <int kColumns, int kSums, int kSteps>
  static INGOT_DEVICE void multiply(float (&sums)[kSums], const u32 (&operands)[kSteps][4], u32 weights,
                                    bool accumulate) {
    const u64 b = describe_unswizzled<kColumns>(shared_address(shared_memory()) + weights);
    wgmma_fence();
    INGOT_UNROLL
    for (int i = 0; i < kSteps; ++i)
      wgmma<Half, false>(sums, operands[i], moved(b, i * 2 * kColumns), accumulate || i > 0);
    wgmma_commit();
  }

  // The lane's are `first` and the row 8 after it. Rows past the end repeat the last, and are not stored.
  INGOT_DEVICE void take_rows(Index first) const {
    const Index rows[2] = {smaller<Index>(first, problem_.m() - 1),
                           smaller<Index>(first + 8, problem_.m() - 1)};
    u32 inputs[kDepth / 16][4];
    INGOT_UNROLL
    for (int i = 0; i < kDepth / 16; ++i) {
      const u32 k = Owned::of_lane(i / 2 * 8);
      set_operands(inputs + i / 2 * 2, i % 2,
                   k < Config::depth ? __builtin_bit_cast(Chunk, problem_.a(0, rows[i % 2], k)) : Chunk{});
    }
    float sums[kWidth / 2] = {}, hidden[kChunk / 2] = {};
    pin_registers(sums), pin_registers(hidden);
    INGOT_ROLLED
    for (u32 column = 0; column < kHidden; column += kChunk) {
      multiply<kHidden>(hidden, inputs, column * 16, false);
      typename Problem::hidden_Fetched fetched[kChunk / 16];
      INGOT_UNROLL
      for (int i = 0; i < kChunk / 16; ++i)
        fetched[i] = problem_.hidden_fetch(0, rows[i % 2], column + Owned::of_lane(i / 2 * 8));
      wgmma_wait<0>();
      pin_registers(hidden);
      u32 operands[kChunk / 16][4];
      INGOT_UNROLL
      for (int i = 0; i < kChunk / 16; ++i) {
        const auto raw = Owned::template sums_of<8>(hidden, i / 2 * 8, i % 2);
        const auto values =
            each_lane<8>([&](int j) { return problem_.hidden_epilogue(raw.lane[j], fetched[i], j); });
        set_operands(operands + i / 2 * 2, i % 2, each_lane<4>([&](int j) {
                       return pack_halves<Half>(values.lane[2 * j], values.lane[2 * j + 1]);
                     }));
        if constexpr (Config::stores_hidden) {
          if (first + i % 2 * 8 < problem_.m())
            problem_.write_hidden(0, rows[i % 2], column + Owned::of_lane(i / 2 * 8), values);
        }
      }
      multiply<kWidth>(sums, operands, kSecondAt + column * kWidth * 2, true);
    }
    finish_rows(sums, first, rows);
  }

  INGOT_DEVICE void finish_rows(float (&sums)[kWidth / 2], Index first, const Index (&rows)[2]) const {
    constexpr int kLanes = Problem::lanes, kVectors = kWidth / 4 / kLanes,
                  kTogether = kVectors % 3 == 0   ? 3
                              : kVectors % 2 == 0 ? 2
                                                  : 1;
    INGOT_UNROLL
    for (int vector = 0; vector < kVectors; vector += kTogether) {
      // All loads go before the first store, which the compiler must assume to overlap them.
      typename Problem::Fetched fetched[2 * kTogether];
      INGOT_UNROLL
      for (int i = 0; i < 2 * kTogether; ++i)
        fetched[i] = problem_.fetch(
            0, rows[i % 2], smaller<u32>(Owned::of_lane((vector + i / 2) * kLanes), Config::width - kLanes));
      if (vector == 0) wgmma_wait<0>(), pin_registers(sums);
      INGOT_UNROLL
      for (int i = 0; i < 2 * kTogether; ++i) {
        const int own = (vector + i / 2) * kLanes;
        if (first + i % 2 * 8 < problem_.m() && Owned::of_lane(own) < Config::width)
          finish(problem_, Owned::template sums_of<kLanes>(sums, own, i % 2), fetched[i], 0, rows[i % 2],
                 Owned::of_lane(own));
      }
    }
  }

  const Problem& problem_;
};

template <class Config, class Problem>
INGOT_DEVICE void chained_matmuls(const Problem& problem) {
  ChainedMatmuls<Config, Problem>(problem).run();
}

}  // namespace ingot
