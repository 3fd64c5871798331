// From one warp's accumulators to global memory.
//
// Loads made at the moment of use would leave the tensor cores idle, so two kinds of operand are fetched
// during the main loop and handed to `problem.epilogue` as `staged` values: those that vary by column alone
// (biases), and one of the result's own shape (a residual), which TMA brings into the buffers that the result
// leaves by. A gate's sum, a folded norm's mean and scale, and one operand that varies by row alone are
// handed over in the same way.
#pragma once

#include "common/faults.cuh"
#include "matmul/sm90_norm.cuh"

namespace ingot {

// Column operands lie in shared memory so that a thread finds its four columns of each 16 side by side.
INGOT_DEVICE u32 place_of_column(u32 n) { return n / 16 * 16 + n % 8 / 2 * 4 + n / 8 % 2 * 2 + n % 2; }

template <int kColumns>
struct Staged {
  float columns[kColumns + 1], tile, gate, mean, scale, row;
};

template <class Config, class Problem>
class WarpEpilogue {
  static constexpr MatmulLayout kLayout = Config::layout;
  using Options = typename Config::Epilogue;
  using Index = typename Problem::Index;
  using Result = typename Options::Result;
  using Sum = typename Accumulator<typename Config::Element>::Type;
  using Norms = RowNorms<Config, Problem>;

 public:
  using Sums = Sum[kLayout.row_blocks][kLayout.tile_n / 2];
  static constexpr bool aims_early = Options::columns_are_weights, writes_stages = Options::norm_centres_a;
  static constexpr bool checks_late = Options::norm_centres_a && Norms::holds_parts;
  static constexpr bool needs_registers = Options::has_norm || Options::stores_moments;

  static INGOT_DEVICE void prefetch_maps(const Problem& problem) {
    if constexpr (requires { prefetch_map(problem.out); }) prefetch_map(problem.out);
    if constexpr (Options::tile_operand) prefetch_map(problem.tile);
  }

  INGOT_DEVICE WarpEpilogue(const Problem& problem, u32 part, u32 warp, u32 lane)
      : problem_(problem), shared_(shared_address(shared_memory())), part_(part), warp_(warp), lane_(lane) {}

  // Reads nothing but the column operands.
  INGOT_DEVICE void aim_at(Tile tile) {
    tile_ = tile;
    tile_.m += static_cast<int>(warp_ / 4 % kLayout.tile_groups * kLayout.row_blocks * 64 + warp_ % 4 * 16);
    INGOT_UNROLL
    for (int i = 0; i < kColumnLoads; ++i) {
      const Index n = smaller<Index>(tile.n + i * 128 + warp_ % 4 * 32 + lane_, problem_.n() - 1);
      columns_[i] = problem_.columns(n);
    }
    if constexpr (Options::has_norm && kLayout.has_one_tile) share_columns();
  }

  INGOT_DEVICE u32 first_row() const { return tile_.m; }  // of this warp

  INGOT_DEVICE void start() {
    if constexpr (Options::row_operand) {
      INGOT_UNROLL
      for (int i = 0; i < 2 * kLayout.row_blocks; ++i)
        rows_[i] = problem_.row(tile_.batch, smaller(row_of(i / 2 * kStripsAcross, i % 2), problem_.m() - 1))
                       .lane[0];
    }
    if constexpr (Options::has_norm) {
      norms_.request(problem_, tile_, lane_);
      // With a norm the main loop has no registers to spare for them, and has to wait for loads anyway.
      if constexpr (!kLayout.has_one_tile) share_columns();
      if constexpr (!Norms::holds_parts) norms_.check(warp_, lane_);
    }
  }

  INGOT_DEVICE bool stages_were_ready() { return norms_.check(warp_, lane_); }

  // The whole warpgroup calls it, unless it checks late.
  INGOT_DEVICE void pass_middle() {
    if constexpr (!Options::has_norm && kLayout.has_one_tile) share_columns();
    if constexpr (Options::has_norm && Norms::holds_parts) norms_.check(warp_, lane_);
  }

  // The whole warpgroup calls it for each stage, before multiplying.
  INGOT_DEVICE void prepare_stage(u32 stage) const {
    if constexpr (Options::has_norm) norms_.centre(stage, warp_, lane_);
  }

  // Call it after the first multiplications are under way: it waits for the last tile's stores.
  INGOT_DEVICE void request_tile_operand() const {
    if constexpr (Options::tile_operand) {
      if (elect_one()) {
        if constexpr (kStoresByTma) tma_wait_stores<0>();
        barrier_expect(landed(), strips_finished<Config>(warp_, part_) * kLayout.strip_bytes);
        INGOT_UNROLL
        for (int strip = 0; strip < kLayout.strips; ++strip) {
          if (!finishes(strip)) continue;
          tma_load(buffer(strip), problem_.tile,
                   problem_.tile_at(column_of(strip), row_of(strip), tile_.batch), landed());
        }
      }
      sync_warp();
    }
  }

  // The whole warpgroup calls it, while the last multiplications run.
  INGOT_DEVICE void prepare_finish() {
    if constexpr (Options::has_norm) norms_.settle();
    if constexpr (!Options::has_norm && !kLayout.has_one_tile) share_columns();
  }

  INGOT_DEVICE void finish(const Sums& sums) {
    if constexpr (Options::tile_operand) {
      barrier_wait(landed(), parity_);
      parity_ ^= 1;
    }
    INGOT_UNROLL
    for (int strip = 0; strip < kLayout.strips; ++strip) {
      if (!finishes(strip)) continue;
      if constexpr (kStoresByTma && !Options::tile_operand) {
        if (elect_one()) tma_wait_stores<kLayout.strip_buffers - 1>();
        sync_warp();
      }
      u32 pairs[kLayout.strip_width / 16][4] = {};
      BlockOperands operands[kLayout.strip_width / 16];
      INGOT_UNROLL
      for (int column = 0; kFetchesAhead && column < kLayout.strip_width; column += 16) {
        INGOT_UNROLL
        for (int pair = 0; pair < 4; ++pair) operands[column / 16][pair] = fetch(strip, column, pair, 0);
      }
      INGOT_UNROLL
      for (int column = 0; column < kLayout.strip_width; column += 16) {
        finish_block(sums[strip / kStripsAcross], strip, column, pairs[column / 16], operands[column / 16]);
        if constexpr (Options::tma_store) block_of(strip, column).store(pairs[column / 16]);
      }
      if constexpr (Options::tma_store) store_strip(strip);
      if constexpr (Options::cell_width > 0) {
        store_cell_moments<Config>(problem_, shared_memory() + (buffer(strip) - shared_), row_of(strip),
                                   column_of(strip), lane_);
        sync_warp();
      } else if constexpr (Options::stores_moments) {
        INGOT_UNROLL
        for (int i = 0; i < kLayout.strip_width / 16; i += 2)
          store_moments<Result>(problem_, pairs[i], pairs[i + 1], row_of(strip), column_of(strip) + i * 16,
                                lane_);
      }
    }
  }

  INGOT_DEVICE void end() const {
    drain();
    // Only now: a branch for each result would hold up the epilogue.
    if constexpr (Options::checks_overflow) {
      if (has_overflowed_) problem_.report_overflow();
    }
  }

 protected:
  static constexpr bool kStoresByTma = Options::tma_store && !kLayout.stores_directly;
  static constexpr int kStripsAcross = kLayout.out_n / kLayout.strip_width;
  static constexpr int kColumnLoads = (kLayout.out_n + 127) / 128;
  // The compiler must assume that a store overlaps the next load, so each load would wait for memory alone. A
  // residual in fp32 is therefore fetched for a whole strip first.
  using BlockOperands = typename Problem::Fetched[4];
  static constexpr bool kFetchesAhead =
      !Options::tma_store && Problem::lanes == 2 && sizeof(BlockOperands) <= 32;
  static_assert(!Options::tma_store || kLayout.strips % kLayout.strip_buffers == 0);
  static_assert(!Options::tile_operand || kLayout.strip_buffers == kLayout.strips);

  // Shared memory must outlive the stores that read it.
  INGOT_DEVICE void drain() const {
    if (kStoresByTma && elect_one()) tma_wait_stores<0>();
  }

  INGOT_DEVICE int row_of(int strip) const { return tile_.m + strip / kStripsAcross * 64; }
  INGOT_DEVICE int column_of(int strip) const {
    return tile_.n + strip % kStripsAcross * kLayout.strip_width;
  }
  INGOT_DEVICE bool finishes(int strip) const { return finisher_of<Config>(warp_, strip) == part_; }
  INGOT_DEVICE u32 landed() const { return shared_ + kLayout.tile_operand_landed_at + 8 * warp_; }

  INGOT_DEVICE u32 buffer(int strip) const {
    constexpr int kBuffers = Options::tma_store ? kLayout.strip_buffers : 1;
    return shared_ + kLayout.strips_at +
           (warp_ * kBuffers + strip % kBuffers) / kLayout.split_k * kLayout.strip_bytes;
  }

  INGOT_DEVICE auto block_of(int strip, int column) const {
    return StripBlock<Result, kLayout.strip_width>(buffer(strip), lane_, column);
  }

  INGOT_DEVICE void store_strip(int strip) const {
    if constexpr (kStoresByTma) {
      fence_async_shared();
      sync_warp();
      if (elect_one())
        tma_store(problem_.out, problem_.out_at(column_of(strip), row_of(strip), tile_.batch), buffer(strip));
    } else {
      sync_warp();
      store_strip_directly<kLayout.strip_width * sizeof(Result) / 2>(
          buffer(strip), lane_, [&](u32 row, u32 half, const Vec<u32, 4>& chunk) {
            const Index m = row_of(strip) + row, n = column_of(strip) + half * (2 / sizeof(Result));
            if (m < problem_.m() && n < problem_.n())
              store_global(
                  reinterpret_cast<Vec<u32, 4>*>(problem_.out() + problem_.out_offset(tile_.batch, m, n)),
                  chunk);
          });
      if constexpr (kLayout.strip_buffers < kLayout.strips) sync_warp();
    }
  }

  INGOT_DEVICE void share_columns() const {
    if constexpr (kLayout.column_operands > 0) {
      sync_group<kLayout.groups>(warp_);
      INGOT_UNROLL
      for (int i = 0; i < kColumnLoads; ++i) {
        const u32 n = i * 128 + warp_ % 4 * 32 + lane_, place = place_of_column(n);
        INGOT_UNROLL
        for (int c = 0; c < kLayout.column_operands; ++c) {
          if (n < kLayout.out_n) shared_columns(c)[place] = columns_[i].lane[c];
        }
      }
      sync_group<kLayout.groups>(warp_);
    }
  }

  INGOT_DEVICE float* shared_columns(int operand) const {
    return reinterpret_cast<float*>(shared_memory() + kLayout.columns_at) +
           (warp_ / 4 * kLayout.column_operands + operand) * kLayout.out_n;
  }

  INGOT_DEVICE Index row_of(int strip, int pair) const { return row_of(strip) + lane_ / 4 + pair % 2 * 8; }
  INGOT_DEVICE Index column_of(int strip, int column, int pair) const {
    return column_of(strip) + column + lane_ % 4 * 2 + pair / 2 * 8;
  }
  INGOT_DEVICE auto fetch(int strip, int column, int pair, int first) const {
    return problem_.fetch(
        tile_.batch, smaller(row_of(strip, pair), problem_.m() - 1),
        smaller<Index>(column_of(strip, column, pair) + first, problem_.n() - Problem::lanes));
  }

  // 16 rows by 16 columns. A thread has four pairs: two rows 8 apart, in two places 8 apart.
  INGOT_DEVICE void finish_block(const Sum (&sums)[kLayout.tile_n / 2], int strip, int column,
                                 u32 (&pairs)[4], const typename Problem::Fetched* ahead = nullptr) {
    const int in_tile = strip % kStripsAcross * kLayout.strip_width + column;
    Vec<float, 4> columns[kLayout.column_operands + 1];
    INGOT_UNROLL
    for (int c = 0; c < kLayout.column_operands; ++c) {
      columns[c] = reinterpret_cast<const Vec<float, 4>*>(shared_columns(c) + in_tile)[lane_ % 4];
    }
    if constexpr (Options::tile_operand) block_of(strip, column).load(pairs);

    INGOT_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      const Index m = row_of(strip, pair), n = column_of(strip, column, pair);
      const auto compute = [&](int first) {
        const auto fetched = kFetchesAhead ? ahead[pair] : fetch(strip, column, pair, first);
        return each_lane<Problem::lanes>([&](int lane) {
          const int i = first + lane;
          Staged<kLayout.column_operands> staged;
          INGOT_UNROLL
          for (int c = 0; c < kLayout.column_operands; ++c)
            staged.columns[c] = columns[c].lane[pair / 2 * 2 + i];
          if constexpr (Options::tile_operand)
            staged.tile = from_pair<typename Options::Tile>(pairs[pair], i);
          if constexpr (Options::row_operand) staged.row = rows_[strip / kStripsAcross * 2 + pair % 2];
          const int sum = in_tile / 2 + pair * 2 + i;
          if constexpr (kLayout.gated) staged.gate = static_cast<float>(sums[kLayout.out_n / 2 + sum]);
          if constexpr (Options::has_norm) {
            const auto norm = norms_.mean_and_scale(strip / kStripsAcross * 2 + pair % 2);
            staged.mean = norm.lane[0], staged.scale = norm.lane[1];
          }
          return problem_.epilogue(static_cast<float>(sums[sum]), fetched, lane, staged);
        });
      };
      if constexpr (Options::tma_store) {
        const auto results = compute(0);
        pairs[pair] = pack_pair<Result>(results.lane[0], results.lane[1]);
        if constexpr (Options::checks_overflow)
          has_overflowed_ |= overflows_f16(results) & (m < problem_.m()) & (n < problem_.n());
      } else {
        INGOT_UNROLL
        for (int first = 0; first < 2; first += Problem::lanes) {
          if (m < problem_.m() && n + first < problem_.n())
            problem_.write(tile_.batch, m, n + first, compute(first));
        }
      }
    }
  }

  const Problem& problem_;
  u32 shared_, part_, warp_, lane_, parity_ = 0;
  bool has_overflowed_ = false;
  Tile tile_{};  // m is this warp's first row
  Vec<float, kLayout.column_operands + 1> columns_[kColumnLoads];
  float rows_[2 * kLayout.row_blocks] = {};
  Norms norms_;
};

}  // namespace ingot
