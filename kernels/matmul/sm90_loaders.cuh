// How the Hopper matmul's operands reach a stage. A loader walks along k for one tile. Only here does a
// convolution differ from a matmul.
#pragma once

#include "matmul/sm90_scheduler.cuh"

namespace ingot {

// The elements in a row of a stage.
template <class Config>
constexpr int kPanel = kRowBytes / sizeof(typename Config::Element);

// The right operand, and its gate.
template <class Config, class Problem>
class WeightLoader {
 public:
  INGOT_DEVICE void load_b(u32 stage, u32 barrier) const {
    const u32 to = stage + kLayout.a_bytes;
    if constexpr (Config::MainLoop::transposed_b) {
      INGOT_UNROLL
      for (int n = 0; n < kLayout.tile_n; n += kPanel<Config>) {
        tma_load(to + n * kRowBytes, problem_.b, {b_.y + n, k_, b_.z, b_.w}, barrier);
      }
    } else if constexpr (kLayout.gated) {
      load_half(0, problem_.b, to, barrier);
      load_half(1, problem_.gate, to + kLayout.out_n * kRowBytes, barrier);
    } else if constexpr (kLayout.multicast_m > 1) {
      tma_load_multicast(to + scheduler_.row_in_set() * kShareOfB * kRowBytes, problem_.b,
                         {k_, b_.y, b_.z, b_.w}, barrier, scheduler_.sharers_of_b());
    } else {
      tma_load(to, problem_.b, {k_, b_.y, b_.z, b_.w}, barrier);
    }
  }

  INGOT_DEVICE void prefetch_b() const {
    tma_prefetch(problem_.b, {k_, b_.y, b_.z, b_.w});
    if constexpr (kLayout.gated) tma_prefetch(problem_.gate, {k_, b_.y, b_.z, b_.w});
  }

 protected:
  static constexpr MatmulLayout kLayout = Config::layout;
  // How many rows of each operand this block loads, for all that share it.
  static constexpr int kShareOfA = kLayout.tile_m / kLayout.multicast_n,
                       kShareOfB = kLayout.tile_n / kLayout.multicast_m;

  // Moves the tile to this block's shares.
  INGOT_DEVICE WeightLoader(const Problem& problem, const TileScheduler<Config>& scheduler, Tile& tile)
      : problem_(problem),
        scheduler_(scheduler),
        k_(static_cast<int>(scheduler.first_k_tile) * kPanel<Config>) {
    tile.m += static_cast<int>(scheduler.column_in_set()) * kShareOfA;
    if constexpr (!kLayout.gated) tile.n += static_cast<int>(scheduler.row_in_set()) * kShareOfB;
  }

  INGOT_DEVICE Coordinates a_at() const { return {a_.x + k_, a_.y, a_.z, a_.w}; }
  INGOT_DEVICE u32 share_of_a(u32 stage) const {
    return stage + scheduler_.column_in_set() * kShareOfA * kRowBytes;
  }

  const Problem& problem_;
  const TileScheduler<Config>& scheduler_;
  int k_;
  Coordinates a_, b_;

 private:
  // Under multicast, each of two blocks loads one half for both.
  INGOT_DEVICE void load_half(u32 half, const TensorMap& map, u32 to, u32 barrier) const {
    static_assert(kLayout.multicast_m <= 2);
    if constexpr (kLayout.multicast_m == 1) {
      tma_load(to, map, {k_, b_.y, b_.z, b_.w}, barrier);
    } else if (half == scheduler_.row_in_set()) {
      tma_load_multicast(to, map, {k_, b_.y, b_.z, b_.w}, barrier, scheduler_.sharers_of_b());
    }
  }
};

template <class Config, class Problem>
class MatrixLoader : public WeightLoader<Config, Problem> {
  using Base = WeightLoader<Config, Problem>;
  using Base::problem_, Base::scheduler_;

 public:
  static constexpr int least_registers = 24;

  INGOT_DEVICE MatrixLoader(const Problem& problem, const TileScheduler<Config>& scheduler, Tile tile)
      : Base(problem, scheduler, tile) {
    this->a_ = problem.a_at(0, tile.m, tile.batch);
    this->b_ = problem.b_at(0, tile.n, tile.batch);
  }

  INGOT_DEVICE void load_a(u32 stage, u32 barrier) const {
    constexpr int kPanels = Config::layout.a_panels;
    Coordinates at = this->a_at();
    INGOT_UNROLL
    for (int panel = 0; panel < kPanels; ++panel, at.x += kPanel<Config> / kPanels) {
      const u32 to = this->share_of_a(stage) + panel * Config::layout.tile_m * kRowBytes;
      if constexpr (Config::layout.multicast_n > 1) {
        tma_load_multicast(to, problem_.a, at, barrier, scheduler_.sharers_of_a());
      } else {
        tma_load(to, problem_.a, at, barrier);
      }
    }
  }

  INGOT_DEVICE void advance() { this->k_ += kPanel<Config>; }
};

// A convolution's k is its taps, and within each tap its panels of channels. Its batch is the group.
template <class Config, class Problem>
class PatchLoader : public WeightLoader<Config, Problem> {
  using Base = WeightLoader<Config, Problem>;
  using Base::problem_, Base::scheduler_, Base::kLayout, Base::k_, Base::b_;
  using Window = typename Problem::Window;
  static constexpr int kPanels = blocks_of(Window::group_channels, kPanel<Config>);
  static constexpr bool kIsVolume = requires { Window::taps_d; };

 public:
  static constexpr int least_registers = 40;

  INGOT_DEVICE PatchLoader(const Problem& problem, const TileScheduler<Config>& scheduler, Tile tile)
      : Base(problem, scheduler, tile) {
    const u32 pixel = tile.m, width = problem.out_width(), height = problem.out_height();
    this->a_ = {tile.batch * Window::group_channels,
                static_cast<int>(pixel % width) * Window::stride_w - Window::pad_w,
                static_cast<int>(pixel / width % height) * Window::stride_h - Window::pad_h,
                static_cast<int>(pixel / width / height)};
    if constexpr (kIsVolume) {
      const u32 plane = this->a_.w;
      this->a_.w = static_cast<int>(plane % problem.out_planes()) * Window::stride_d - Window::pad_d;
      volume_ = static_cast<int>(plane / problem.out_planes());
    }
    b_ = {0, tile.batch * static_cast<int>(problem.n()) + tile.n,
          static_cast<int>(scheduler.first_k_tile / kPanels), 0};
    k_ = static_cast<int>(scheduler.first_k_tile % kPanels) * kPanel<Config>;
  }

  INGOT_DEVICE void load_a(u32 stage, u32 barrier) const {
    const Coordinates at = this->a_at();
    const u32 to = this->share_of_a(stage);
    const u32 tap = b_.z, right = tap % Window::taps_w * Window::dilation_w,
              down = tap / Window::taps_w * Window::dilation_h;
    if constexpr (kIsVolume) {
      const u32 row = tap / Window::taps_w;
      tma_load_volume<(kLayout.multicast_n > 1)>(
          to, problem_.a, at, volume_, right, row % Window::taps_h * Window::dilation_h,
          row / Window::taps_h * Window::dilation_d, barrier, scheduler_.sharers_of_a());
    } else if constexpr (kLayout.multicast_n > 1) {
      tma_load_im2col_multicast(to, problem_.a, at, right, down, barrier, scheduler_.sharers_of_a());
    } else {
      tma_load_im2col(to, problem_.a, at, right, down, barrier);
    }
  }

  INGOT_DEVICE void advance() {
    k_ += kPanel<Config>;
    if (k_ == kPanels * kPanel<Config>) k_ = 0, ++b_.z;
  }

 private:
  int volume_ = 0;
};

}  // namespace ingot
