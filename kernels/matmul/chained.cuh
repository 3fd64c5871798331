// Two narrow linear layers back to back, on Hopper. A block keeps the weights of both in shared memory. Each
// warpgroup takes 64 rows through a chunk of the hidden columns at a time: the first layer's results, rounded
// as if they were stored, are the second's operand as they lie in registers. Warpgroups never meet, so one's
// epilogue overlaps another's multiplications.
//
// Of each *run* of 64 bytes in a row, a lane holds 16 bytes of neighbours.
#pragma once

#include "arch/sm90_wgmma_any.cuh"
#include "common/epilogue.cuh"
#include "common/lanes.cuh"
#include "common/tiles_sm90.cuh"
#include "matmul/owned_filters.cuh"

namespace ingot {

template <class Config, class Problem>
class ChainedMatmuls {
  using Index = typename Problem::Index;
  using Element = typename Config::Element;
  using Sum = typename Accumulator<Element>::Type;
  using Chunk = Vec<u32, 4>;
  static constexpr int kOwn = 16 / sizeof(Element), kRun = 4 * kOwn;
  using Owned = OwnedFilters<kOwn>;
  static constexpr int kDepth = blocks_of(Config::depth, kRun) * kRun,
                       kWidth = blocks_of(Config::width, kRun) * kRun;
  static constexpr int kHidden = Config::hidden, kChunk = Config::chunk;
  static constexpr int kSecondAt = kDepth * kHidden * sizeof(Element),
                       kColumnsAt = kSecondAt + kHidden * kWidth * sizeof(Element);
  static_assert(kHidden % kChunk == 0 && kColumnsAt + Config::columns * kHidden * 4 <= Config::shared_bytes);

  struct Staged {
    float columns[Config::columns + 1];
  };

 public:
  INGOT_DEVICE explicit ChainedMatmuls(const Problem& problem) : problem_(problem) {}

  INGOT_DEVICE void run() const {
    let_later_kernels_start();
    copy_weights<kHidden, Config::depth>(0, [&](u32 filter, u32 k) { return problem_.first(0, filter, k); });
    copy_weights<Config::width, kHidden>(kSecondAt,
                                         [&](u32 filter, u32 k) { return problem_.second(0, filter, k); });
    copy_columns();
    fence_async_shared();
    sync_block();
    wait_for_earlier_kernels();
    const Index tiles = blocks_of<Index>(problem_.m(), 64), warp = warp_uniform(thread_index() / 32);
    const Index stride = Config::threads / 128 * block_count();
    const auto first_row = [&](Index tile) {
      return (problem_.backwards() ? tiles - 1 - tile : tile) * 64 + warp % 4 * 16;
    };
    const auto count_from = [&](Index row) { return smaller<Index>(problem_.m() - row, 16); };
    INGOT_ROLLED
    for (Index tile = warp / 4 * block_count() + block_index(); tile < tiles; tile += stride) {
      // Memory is faster on whole rows than on the pieces that each chunk reads.
      if (Config::prefetches && elect_one()) {
        if (const Index row = first_row(tile); row < problem_.m())
          problem_.prefetch_operands(row, count_from(row));
        if (const Index row = first_row(tile + stride); tile + stride < tiles && row < problem_.m())
          problem_.prefetch_input(row, count_from(row));
      }
      sync_warp();
      take_rows(first_row(tile) + WarpLanes::first_row());
    }
  }

 private:
  // They lie as [chunk of k, filter]. wgmma expects a lane's four words of a run 16 bytes apart, so the words
  // of each run are transposed.
  template <int kFilters, int kLength, class Load>
  static INGOT_DEVICE void copy_weights(u32 to, Load load_chunk) {
    constexpr u32 kColumns = blocks_of(kFilters, kRun) * kRun, kAll = kColumns * blocks_of(kLength, kRun) * 4,
                  kTogether = 8;
    INGOT_ROLLED
    for (u32 first = thread_index(); first < kAll; first += kTogether * Config::threads) {
      Chunk chunks[kTogether] = {};
      INGOT_UNROLL
      for (u32 j = 0, i = first; j < kTogether; ++j, i += Config::threads) {
        const u32 filter = Owned::in_column(i / 4 % kColumns), k = i / 4 / kColumns * kRun + i % 4 * kOwn;
        if (filter < kFilters && k < kLength) chunks[j] = __builtin_bit_cast(Chunk, load_chunk(filter, k));
      }
      INGOT_UNROLL
      for (u32 j = 0, i = first; j < kTogether; ++j, i += Config::threads) {
        u32* words = reinterpret_cast<u32*>(shared_memory() + to) + i / 4 / kColumns * 3 * 4 * kColumns + i;
        INGOT_UNROLL
        for (u32 word = 0; word < 4 && i < kAll; ++word) words[word * 4 * kColumns] = chunks[j].lane[word];
      }
    }
  }

  // Of the first epilogue's operands that vary by column alone. The four lanes of a row find their next four
  // columns side by side.
  static INGOT_DEVICE u32 place_of(int operand, u32 run, u32 lane, u32 own) {
    return kColumnsAt + (operand * kHidden + run * kRun + own / 4 * 16 + lane * 4 + own % 4) * 4;
  }

  INGOT_DEVICE void copy_columns() const {
    for (u32 n = thread_index(); n < kHidden && Config::columns > 0; n += Config::threads) {
      const auto values = problem_.columns(n);
      INGOT_UNROLL
      for (int c = 0; c < Config::columns; ++c)
        *reinterpret_cast<float*>(shared_memory() + place_of(c, n / kRun, n / kOwn % 4, n % kOwn)) =
            values.lane[c];
    }
  }

  // From the lane's share of a run in one of its two rows.
  static INGOT_DEVICE void set_operands(u32 (*operands)[4], int row, const Chunk& chunk) {
    INGOT_UNROLL
    for (int word = 0; word < 4; ++word) operands[word / 2][word % 2 * 2 + row] = chunk.lane[word];
  }

  template <int kColumns, int kSums, int kSteps>
  static INGOT_DEVICE void multiply(Sum (&sums)[kSums], const u32 (&operands)[kSteps][4], u32 weights,
                                    bool accumulate) {
    const u64 b = describe_unswizzled<kColumns>(shared_address(shared_memory()) + weights);
    wgmma_fence();
    INGOT_UNROLL
    for (int i = 0; i < kSteps; ++i)
      held_wgmma<Element>(sums, operands[i], moved(b, i * 2 * kColumns), accumulate || i > 0);
    wgmma_commit();
  }

  // The lane's share of one run of hidden columns in both its rows, rounded.
  template <class Fetched>
  INGOT_DEVICE void finish_run(const Sum* sums, u32 run, const Fetched* fetched, Chunk (&results)[2]) const {
    INGOT_UNROLL
    for (int own = 0; own < kOwn; own += 4) {
      Vec<float, 4> columns[Config::columns + 1];
      INGOT_UNROLL
      for (int c = 0; c < Config::columns; ++c)
        columns[c] = load_shared<Vec<float, 4>>(place_of(c, run, thread_index() % 4, own));
      INGOT_UNROLL
      for (int row = 0; row < 2; ++row) {
        const auto raw = Owned::template sums_of<4>(sums, own, row);
        const auto words = pack_words<Element>(each_lane<4>([&](int j) {
          Staged staged;
          INGOT_UNROLL
          for (int c = 0; c < Config::columns; ++c) staged.columns[c] = columns[c].lane[j];
          return problem_.hidden_epilogue(raw.lane[j], fetched[row], own + j, staged);
        }));
        INGOT_UNROLL
        for (u32 i = 0; i < sizeof(Element); ++i) results[row].lane[own * 4 / kOwn + i] = words.lane[i];
      }
    }
  }

  // The lane's are `first` and the row 8 after it. Rows past the end repeat the last, and are not stored.
  INGOT_DEVICE void take_rows(Index first) const {
    const Index rows[2] = {smaller<Index>(first, problem_.m() - 1),
                           smaller<Index>(first + 8, problem_.m() - 1)};
    u32 inputs[2 * kDepth / kRun][4];
    INGOT_UNROLL
    for (int i = 0; i < 2 * kDepth / kRun; ++i) {
      const u32 k = Owned::of_lane(i / 2 * kOwn);
      set_operands(inputs + i / 2 * 2, i % 2,
                   k < Config::depth ? __builtin_bit_cast(Chunk, problem_.a(0, rows[i % 2], k)) : Chunk{});
    }
    Sum sums[kWidth / 2] = {}, hidden[kChunk / 2] = {};
    pin_registers(sums), pin_registers(hidden);
    INGOT_ROLLED
    for (u32 column = 0; column < kHidden; column += kChunk) {
      multiply<kHidden>(hidden, inputs, column * 16, false);
      typename Problem::hidden_Fetched fetched[2 * kChunk / kRun];
      INGOT_UNROLL
      for (int i = 0; i < 2 * kChunk / kRun; ++i)
        fetched[i] = problem_.hidden_fetch(0, rows[i % 2], column + Owned::of_lane(i / 2 * kOwn));
      wgmma_wait<0>();
      pin_registers(hidden);
      u32 operands[2 * kChunk / kRun][4];
      INGOT_UNROLL
      for (int run = 0; run < kChunk / kRun; ++run) {
        Chunk results[2];
        finish_run(hidden + run * kRun / 2, column / kRun + run, fetched + 2 * run, results);
        INGOT_UNROLL
        for (int row = 0; row < 2; ++row) {
          set_operands(operands + 2 * run, row, results[row]);
          if constexpr (Config::stores_hidden) {
            const Index offset = problem_.hidden_offset(0, rows[row], column + Owned::of_lane(run * kOwn));
            if (first + row * 8 < problem_.m())
              store_global(reinterpret_cast<Chunk*>(problem_.hidden() + offset), results[row]);
          }
        }
      }
      multiply<kWidth>(sums, operands, kSecondAt + column * kWidth * sizeof(Element), true);
    }
    finish_rows(sums, first, rows);
  }

  INGOT_DEVICE void finish_rows(Sum (&sums)[kWidth / 2], Index first, const Index (&rows)[2]) const {
    constexpr int kLanes = Problem::lanes, kVectors = kWidth / 4 / kLanes,
                  kTogether = kLanes > 8          ? 1
                              : kVectors % 3 == 0 ? 3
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
