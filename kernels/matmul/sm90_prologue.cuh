// Pointwise work on the left operand, in the Hopper matmul's main loop. Consumers load their rows of a stage,
// apply `problem.prologue`, and give wgmma the rounded results in registers. The expression's other operands
// vary by column alone. Those of the block's part of k stay in shared memory, as [operand, column].
#pragma once

#include "arch/sm90_wgmma_held.cuh"
#include "common/lanes.cuh"
#include "matmul/sm90.cuh"

namespace ingot {

template <class Config, class Problem>
class Prologue {
  static constexpr MatmulLayout kLayout = Config::layout;
  using Options = typename Config::Prologue;
  using Half = typename Config::Element;
  static constexpr int kSteps = Config::MainLoop::panel_bytes / 32, kOperands = kLayout.prologue_operands;
  static constexpr int kColumns = kLayout.prologue_columns;

 public:
  static constexpr bool exists = true, loads_early = Options::loads_early;

  INGOT_DEVICE Prologue(const Problem& problem, const TileScheduler<Config>& scheduler, u32 warp, u32 lane)
      : problem_(problem), first_k_tile_(scheduler.first_k_tile), warp_(warp), lane_(lane) {}

  // All consumers call it, once.
  INGOT_DEVICE void load_columns() const {
    if constexpr (kOperands > 0) {
      constexpr int kThreads = kLayout.warps * 32, kLoads = blocks_of(kColumns, kThreads);
      const u32 thread = warp_ * 32 + lane_;
      const auto loaded = each_lane<kLoads>([&](int i) {
        return problem_.prologue_columns(
            smaller<u32>(first_k_tile_ * kPanelWidth + i * kThreads + thread, Options::depth - 1));
      });
      INGOT_UNROLL
      for (int i = 0; i < kLoads * kOperands; ++i) {
        const u32 column = i / kOperands * kThreads + thread;
        if (column < kColumns)
          columns_of(i % kOperands)[place_of_column(column)] = loaded.lane[i / kOperands].lane[i % kOperands];
      }
      sync_threads(kLayout.groups == 1 ? 1 : 3, kThreads);
    }
  }

  // `b` describes the stage's right operand. Each 16 columns are multiplied while the
  // next are made.
  INGOT_DEVICE void multiply(float (&sums)[kLayout.row_blocks][kLayout.tile_n / 2], u32 stage, u64 b,
                             u32 k_tile) {
    const bool is_last = first_k_tile_ + k_tile == Options::depth / kPanelWidth;
    Inputs next = load_inputs(stage, k_tile, 0);
    INGOT_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const Inputs inputs = next;
      if (step + 1 < kSteps) next = load_inputs(stage, k_tile, step + 1);
      u32 a[kLayout.row_blocks][4];
      INGOT_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        // TMA fills both operands with zeros past k, which the expression could turn into infinities.
        constexpr int kRest = Options::depth % kPanelWidth;
        a[i / 4][i % 4] = apply(inputs, i, kRest > 0 && step * 16 + i % 4 / 2 * 8 >= kRest && is_last);
      }
      wgmma_fence();
      INGOT_UNROLL
      for (int block = 0; block < kLayout.row_blocks; ++block) {
        constexpr bool kTransposed = Config::MainLoop::transposed_b;
        wgmma<Half, kTransposed>(sums[block], a[block],
                                 moved(b, step * (kTransposed ? kNextRows : kNextColumns)),
                                 k_tile > 0 || step > 0);
      }
      wgmma_commit();
      wgmma_wait<(kSteps > 2 ? 2 : kSteps - 1)>();
    }
  }

  // `first_row` is the warp's. Rows past the end were zeros, and their results do not count.
  INGOT_DEVICE void end_tile(u32 first_row) {
    if constexpr (Options::reports_overflow) {
      INGOT_UNROLL
      for (int i = 0; i < 2 * kLayout.row_blocks; ++i) {
        if (has_overflowed_[i] && first_row + i / 2 * 64 + i % 2 * 8 + lane_ / 4 < problem_.m())
          problem_.report_prologue_overflow();
        has_overflowed_[i] = false;
      }
    }
  }

 private:
  // Of 16 columns, a thread has four pairs in each row block: two rows 8 apart, in two places 8 apart.
  static constexpr int kPairs = 4 * kLayout.row_blocks;
  struct Inputs {
    Vec<float, 2> pairs[kPairs];
    Vec<float, 4> columns[kOperands + 1];
  };

  static INGOT_DEVICE float* columns_of(int operand) {
    return reinterpret_cast<float*>(shared_memory() + kLayout.prologue_at) + operand * kColumns;
  }

  INGOT_DEVICE Inputs load_inputs(u32 stage, u32 k_tile, int step) const {
    using Input = typename Options::Input;
    Inputs inputs;
    INGOT_UNROLL
    for (int block = 0; block < kLayout.row_blocks; ++block) {
      const u32 row = (warp_ / 4 % kLayout.tile_groups * kLayout.row_blocks + block) * 64 + warp_ % 4 * 16;
      const u32 rows = stage * kLayout.stage_bytes + row * kRowBytes;
      u32 halves[4] = {};
      if constexpr (is_half<Input>)
        load_matrices(halves,
                      block_address<kPanelWidth>(shared_address(shared_memory()) + rows, lane_, step * 16));
      INGOT_UNROLL
      for (int i = 0; i < 4; ++i) {
        if constexpr (is_half<Input>) {
          inputs.pairs[block * 4 + i] = unpack_halves<Input>(halves[i]);
        } else {
          const u32 byte = (step % 2 * 16 + i / 2 * 8 + lane_ % 4 * 2) * 4;
          inputs.pairs[block * 4 + i] =
              load_shared<Vec<float, 2>>(rows + (step / 2 * kLayout.tile_m + i % 2 * 8) * kRowBytes +
                                         swizzled<kPanelWidth>(lane_ / 4 * kRowBytes + byte));
        }
      }
    }
    INGOT_UNROLL
    for (int c = 0; c < kOperands; ++c)
      inputs.columns[c] =
          reinterpret_cast<const Vec<float, 4>*>(columns_of(c) + k_tile * kPanelWidth + step * 16)[lane_ % 4];
    return inputs;
  }

  // The rounded results of one pair.
  INGOT_DEVICE u32 apply(const Inputs& inputs, int i, bool is_past_k) {
    const auto results = each_lane<2>([&](int j) {
      return problem_.prologue(inputs.pairs[i].lane[j],
                               [&](int c) { return inputs.columns[c].lane[i % 4 / 2 * 2 + j]; });
    });
    if constexpr (Options::reports_overflow)
      has_overflowed_[i / 4 * 2 + i % 2] |= overflows_f16(results) & !is_past_k;
    return is_past_k ? 0 : pack_halves<Half>(results.lane[0], results.lane[1]);
  }

  const Problem& problem_;
  u32 first_k_tile_, warp_, lane_;
  bool has_overflowed_[2 * kLayout.row_blocks] = {};  // by row
};

template <class Config, class Problem>
INGOT_DEVICE void matmul_with_prologue(const Problem& problem) {
  using Epilogue = WarpEpilogue<Config, Problem>;
  using Loop = WgmmaLoop<Config, Problem, MatrixLoader<Config, Problem>, Epilogue, Prologue<Config, Problem>>;
  run_pipeline<Config, TileScheduler<Config>, Loop, Epilogue>(problem);
}

}  // namespace ingot
