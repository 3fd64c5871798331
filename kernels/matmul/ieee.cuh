// Matmul and convolution in fp32 by multiply-add, on NVIDIA. A warp has 32 or 48 rows, and a lane a quarter
// of them by up to 16 columns. A small tile keeps that ratio of arithmetic to loads by giving its warps
// `slices` of k.
//
// Both operands are transposed on their way into shared memory. With vectors along k, half of the
// multiply-adds would read two registers of one bank, which costs a third of the rate.
#pragma once

#include "common/cores_sm80.cuh"
#include "matmul/tiled.cuh"

namespace ingot {

// A stage lies as [k % 4, k / 4, row], with the rows of a before those of b.
template <class Config>
struct IeeeStage {
  static constexpr int kChunks = Config::row_bytes / 16;
  static constexpr int kPitch =
      (Config::tile_m + Config::tile_n) * 4 + (kChunks < 8 ? 32 : 16);  // against conflicts
  static constexpr int kBytes = 4 * kChunks * kPitch;

  static INGOT_DEVICE u32 place(u32 row, u32 chunk, int k) {
    return (k * kChunks + chunk) * kPitch + row * 4;
  }

  // For TileLoader. Chunks wait in registers while the stage before them is multiplied.
  template <int kSlots>
  struct Copies {
    Vec<float, 4> chunks[kSlots];

    INGOT_DEVICE void start(int slot, u32 /*stage*/, u32 /*offset*/, const float* from, u32 bytes) {
      chunks[slot] = {};
      if (bytes == 16) {
        chunks[slot] = load<4>(from);
      } else if constexpr (Config::ragged) {
        chunks[slot] = each_lane<4>([&](u32 k) { return k * 4 < bytes ? load_global(from + k) : 0.0F; });
      }
    }

    INGOT_DEVICE void store(u32 stage) const {
      char* first = shared_memory() + stage + place(thread_index() / kChunks, thread_index() % kChunks, 0);
      INGOT_UNROLL
      for (int i = 0; i < 4 * kSlots; ++i)
        *reinterpret_cast<float*>(first + place(i / 4 * Config::threads / kChunks, 0, i % 4)) =
            chunks[i / 4].lane[i % 4];
    }
  };
};

template <class Config, class Problem>
class IeeeMatmul {
  using Index = typename Problem::Index;
  using Stage = IeeeStage<Config>;
  using Four = Vec<float, 4>;
  static constexpr int kRows = Config::tile_m / Config::warps_m / 4,
                       kVectors = Config::tile_n / Config::warps_n / 32;  // of a lane
  static constexpr int kSliceThreads = Config::warps_m * Config::warps_n * 32,
                       kSlices = Config::threads / kSliceThreads;
  static_assert(kRows % 4 == 0 && Stage::kChunks % kSlices == 0);
  static_assert(Problem::lanes <= 4);
  static_assert(2 * Stage::kBytes <= Config::shared_bytes);
  static_assert(Config::threads * kRows * kVectors * 16 <= Config::shared_bytes);

 public:
  INGOT_DEVICE explicit IeeeMatmul(const Problem& problem) : problem_(problem) {
    // Shared memory serves a load of 16 bytes twice as fast if lanes 1 or 2 apart have the same address.
    const u32 lane = thread_index() % 32, warp = thread_index() % kSliceThreads / 32;
    row_ = warp / Config::warps_n * kRows * 4 + (lane / 2 % 2 + lane / 16 * 2) * 4;
    column_ = warp % Config::warps_n * kVectors * 32 + (lane % 2 + lane / 4 % 4 * 2) * 4;
  }

  INGOT_DEVICE void run() {
    const u32 rows = blocks_of<Index>(problem_.m(), Config::tile_m),
              columns = blocks_of<Index>(problem_.n(), Config::tile_n);
    const TilePlace tile = banded_tile<8>(block_index(), rows, columns);
    const Index m0 = Index{tile.row} * Config::tile_m, n0 = Index{tile.column} * Config::tile_n;
    TileLoader<Stage, Config, Problem> loader(problem_, tile.batch, m0, n0);
    const Index steps = loader.steps();
    let_later_kernels_start();
    wait_for_earlier_kernels();
    if (Config::counted && m0 >= problem_.live()) return;

    loader.load_next(0);
    loader.copies.store(0);
    sync_block();
    // Each k's operands are loaded during the k before it, even across the barrier between two stages.
    const u32 first = Stage::place(0, slice() * kOwnChunks, 0);
    Operands next = operands_at(first);
    INGOT_ROLLED
    for (Index step = 0; step < steps; ++step) {
      const u32 stage = step % 2 * Stage::kBytes, other = Stage::kBytes - stage;
      if (step + 1 < steps) loader.load_next(0);
      INGOT_ROLLED
      for (u32 chunk = 0; chunk < kOwnChunks; chunk += kUnrolled) {
        INGOT_UNROLL
        for (int k = 1; k <= 4 * kUnrolled; ++k) {
          const Operands now = next;
          u32 from = stage + first + Stage::place(0, chunk + k / 4, k % 4);
          if (k == 4 * kUnrolled && chunk + kUnrolled == kOwnChunks) {
            loader.copies.store(other);
            sync_block();
            from = other + first;
          }
          next = operands_at(from);
          multiply(now);
        }
      }
    }
    finish_tile(tile.batch, m0, n0);
  }

 private:
  static constexpr int kOwnChunks = Stage::kChunks / kSlices;
  static constexpr int kUnrolled = smaller(kOwnChunks, Config::unrolled_chunks);

  struct Operands {
    Four a[kRows / 4], b[kVectors];
  };

  static INGOT_DEVICE u32 slice() { return thread_index() / kSliceThreads; }

  INGOT_DEVICE Operands operands_at(u32 k) const {
    Operands operands;
    INGOT_UNROLL
    for (int v = 0; v < kRows / 4; ++v)
      operands.a[v] = load_shared<Four>(k + Stage::place(row_ + v * 16, 0, 0));
    INGOT_UNROLL
    for (int v = 0; v < kVectors; ++v)
      operands.b[v] = load_shared<Four>(k + Stage::place(Config::tile_m + column_ + v * 32, 0, 0));
    return operands;
  }

  // To and fro, so that each multiply-add shares an operand with the one before it. ptxas keeps most of that
  // order in runs of 8.
  INGOT_DEVICE void multiply(const Operands& operands) {
    constexpr int kRun = kVectors == 2 ? 8 : kRows;
    INGOT_UNROLL
    for (int turn = 0; turn < kRows * 4 * kVectors; ++turn) {
      const int run = turn / kRun, along = run % 2 == 0 ? turn % kRun : kRun - 1 - turn % kRun;
      const int i = kRun == kRows ? along : run, j = kRun == kRows ? run : along;
      sums_[i][j] += operands.a[i / 4].lane[i % 4] * operands.b[j / 4].lane[j % 4];
    }
  }

  // The sums pass through shared memory, where the slices meet in a fixed order. That also keeps the
  // epilogue's code short.
  INGOT_DEVICE void finish_tile(Index batch, Index m0, Index n0) const {
    constexpr int kLanes = Problem::lanes, kTogether = smaller(8 / kSlices, kLanes);
    // One by one: a vector would tie the sums to registers in the banks of their operands.
    float* parts = reinterpret_cast<float*>(shared_memory());
    sync_block();
    INGOT_UNROLL
    for (int i = 0; i < kRows * 4 * kVectors; ++i)
      parts[i * Config::threads + thread_index()] = sums_[i / 4 % kRows][i / 4 / kRows * 4 + i % 4];
    sync_block();
    INGOT_ROLLED
    for (u32 first = slice() * kTogether; first < kRows * kVectors; first += kSlices * kTogether) {
      const Index m = m0 + row_ + first % kRows / 4 * 16 + first % 4, n = n0 + column_ + first / kRows * 32;
      Four totals[kTogether] = {};
      INGOT_UNROLL
      for (int i = 0; i < kTogether * 4 * kSlices; ++i)
        totals[i / kSlices / 4].lane[i / kSlices % 4] +=
            parts[(first * 4 * kSlices + i) * kSliceThreads + thread_index() % kSliceThreads];
      INGOT_UNROLL
      for (int lane = 0; lane < 4; lane += kLanes) {
        if (n + lane >= problem_.n()) continue;
        // All loads go before the first store, which the compiler must assume to overlap them.
        typename Problem::Fetched fetched[kTogether];
        INGOT_UNROLL
        for (int i = 0; i < kTogether; ++i)
          fetched[i] = problem_.fetch(batch, smaller<Index>(m + i, problem_.m() - 1), n + lane);
        INGOT_UNROLL
        for (int i = 0; i < kTogether; ++i) {
          const auto values = each_lane<kLanes>([&](int j) { return totals[i].lane[lane + j]; });
          if (m + i < problem_.m()) finish(problem_, values, fetched[i], batch, m + i, n + lane);
        }
      }
    }
  }

  const Problem& problem_;
  u32 row_, column_;  // the lane's first, in the tile; its runs of four are 16 rows and 32 columns apart
  float sums_[kRows][4 * kVectors] = {};
};

template <class Config, class Problem>
INGOT_DEVICE void ieee_matmul(const Problem& problem) {
  IeeeMatmul<Config, Problem>(problem).run();
}

}  // namespace ingot
