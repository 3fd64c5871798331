// The one thread of the Hopper matmul that feeds the ring. Only here does a convolution differ from a matmul.
#pragma once

#include "matmul/sm90_layout.cuh"

namespace ingot {

// Walks along k for one tile. A convolution's k is its taps, and within each tap its panels of channels.
// Its batch is the group.
template <class Config, class Problem>
class OperandWalk {
  // How many rows of each operand this block loads, for all that share it.
  static constexpr int kShareOfA = Config::tile_m / Config::team_n,
                       kShareOfB = Config::tile_n / Config::team_m;

 public:
  INGOT_DEVICE OperandWalk(const Problem& problem, const Schedule<Config>& schedule, Tile tile)
      : problem_(problem), schedule_(schedule), k_(static_cast<int>(schedule.first_step) * kPanelWidth) {
    tile.m += static_cast<int>(schedule.team_column()) * kShareOfA;
    if constexpr (!Config::gated) tile.n += static_cast<int>(schedule.team_row()) * kShareOfB;
    if constexpr (Config::convolution) {
      using Window = typename Problem::Window;
      const u32 pixel = tile.m, width = problem.out_width(), height = problem.out_height();
      a_ = {tile.batch * Window::group_channels,
            static_cast<int>(pixel % width) * Window::stride_w - Window::pad_w,
            static_cast<int>(pixel / width % height) * Window::stride_h - Window::pad_h,
            static_cast<int>(pixel / width / height)};
      b_ = {0, tile.batch * static_cast<int>(problem.n()) + tile.n,
            static_cast<int>(schedule.first_step / panels()), 0};
      k_ = static_cast<int>(schedule.first_step % panels()) * kPanelWidth;
    } else {
      a_ = problem.a_at(0, tile.m, tile.batch);
      b_ = problem.b_at(0, tile.n, tile.batch);
    }
  }

  INGOT_DEVICE void load_a(u32 stage, u32 barrier) const {
    const Coordinates at{a_.x + k_, a_.y, a_.z, a_.w};
    const u32 to = stage + schedule_.team_column() * kShareOfA * kRowBytes;
    if constexpr (Config::convolution) {
      using Window = typename Problem::Window;
      const u32 tap = b_.z, right = tap % Window::taps_w * Window::dilation_w,
                down = tap / Window::taps_w * Window::dilation_h;
      if constexpr (Config::team_n > 1) {
        tma_load_im2col_multicast(to, problem_.a, at, right, down, barrier, schedule_.sharers_of_a());
      } else {
        tma_load_im2col(to, problem_.a, at, right, down, barrier);
      }
    } else if constexpr (Config::team_n > 1) {
      tma_load_multicast(to, problem_.a, at, barrier, schedule_.sharers_of_a());
    } else {
      tma_load(to, problem_.a, at, barrier);
    }
  }

  INGOT_DEVICE void load_b(u32 stage, u32 barrier) const {
    const u32 to = stage + MatmulLayout<Config>::a_bytes;
    if constexpr (Config::transposed_b) {
      INGOT_UNROLL
      for (int n = 0; n < Config::tile_n; n += kPanelWidth) {
        tma_load(to + n * kRowBytes, problem_.b, {b_.y + n, k_, b_.z, b_.w}, barrier);
      }
    } else if constexpr (Config::gated) {
      load_half(0, problem_.b, to, barrier);
      load_half(1, problem_.gate, to + MatmulLayout<Config>::out_n * kRowBytes, barrier);
    } else if constexpr (Config::team_m > 1) {
      tma_load_multicast(to + schedule_.team_row() * kShareOfB * kRowBytes, problem_.b,
                         {k_, b_.y, b_.z, b_.w}, barrier, schedule_.sharers_of_b());
    } else {
      tma_load(to, problem_.b, {k_, b_.y, b_.z, b_.w}, barrier);
    }
  }

  INGOT_DEVICE void prefetch_b() const {
    tma_prefetch(problem_.b, {k_, b_.y, b_.z, b_.w});
    if constexpr (Config::gated) tma_prefetch(problem_.gate, {k_, b_.y, b_.z, b_.w});
  }

  INGOT_DEVICE void advance() {
    k_ += kPanelWidth;
    if constexpr (Config::convolution) {
      if (k_ == panels() * kPanelWidth) k_ = 0, ++b_.z;
    }
  }

 private:
  // In a team, each of two blocks loads one half for both.
  INGOT_DEVICE void load_half(u32 half, const TensorMap& map, u32 to, u32 barrier) const {
    static_assert(Config::team_m <= 2);
    if constexpr (Config::team_m == 1) {
      tma_load(to, map, {k_, b_.y, b_.z, b_.w}, barrier);
    } else if (half == schedule_.team_row()) {
      tma_load_multicast(to, map, {k_, b_.y, b_.z, b_.w}, barrier, schedule_.sharers_of_b());
    }
  }

  static INGOT_DEVICE constexpr int panels() {
    return blocks_of(Problem::Window::group_channels, kPanelWidth);
  }

  const Problem& problem_;
  const Schedule<Config>& schedule_;
  int k_;
  Coordinates a_, b_;
};

template <class Config, class Problem>
INGOT_DEVICE void produce(const Problem& problem, const Schedule<Config>& schedule, u32 shared) {
  using Layout = MatmulLayout<Config>;
  using Walk = OperandWalk<Config, Problem>;

  if (Config::counted && schedule.first_unit >= schedule.units) return;

  // Weights do not depend on the previous kernel: fill the ring with them before waiting for it.
  u32 early = Config::b_is_weight ? smaller<u32>(Config::stages, schedule.steps) : 0;
  Walk walk(problem, schedule, schedule.tile(schedule.first_unit));
  if constexpr (Config::b_is_weight) {
    Walk ahead = walk;
    for (u32 step = 0; step < early; ++step, ahead.advance()) {
      const u32 full = shared + Layout::full + 8 * step;
      barrier_expect(full, Layout::stage_bytes);
      ahead.load_b(shared + step * Layout::stage_bytes, full);
    }
    // With a single wave there is time for one row of tiles to bring the rest as far as L2.
    if constexpr (!Config::transposed_b) {
      const Tile tile = schedule.tile(schedule.first_unit);
      if (schedule.units <= schedule.unit_stride &&
          (Config::attends ? tile.batch == 0 : tile.m < Config::tile_m * Config::team_m)) {
        for (u32 step = early; step < schedule.steps; ++step, ahead.advance()) ahead.prefetch_b();
      }
    }
  }
  wait_for_earlier_kernels();

  RingPosition<Config::stages> ring;
  const auto feed = [&](Walk& operands) {
    INGOT_ROLLED
    for (u32 step = 0; step < schedule.steps; ++step, ring.advance(), operands.advance()) {
      const u32 stage = shared + ring.stage * Layout::stage_bytes,
                full = shared + Layout::full + 8 * ring.stage;
      if (step >= early) {
        barrier_wait(shared + Layout::empty + 8 * ring.stage, ring.parity ^ 1);
        barrier_expect(full, Layout::stage_bytes);
        operands.load_b(stage, full);
      }
      operands.load_a(stage, full);
    }
  };
  feed(walk);
  early = 0;
  for (u32 unit = schedule.first_unit + schedule.unit_stride; unit < schedule.units;
       unit += schedule.unit_stride) {
    Walk next(problem, schedule, schedule.tile(unit));
    feed(next);
  }

  // Memory would be idle while this kernel ends and the next starts.
  const u32 share = blocks_of<u32>(problem.next_bytes(), 16 * block_count()) * 16,
            first = block_index() * share;
  if (first < problem.next_bytes())
    prefetch_bytes(problem.next_weights() + first, smaller<u32>(share, problem.next_bytes() - first));
}

}  // namespace ingot
