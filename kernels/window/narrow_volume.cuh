// 3-D convolution with few channels or few filters, on mma. As a matmul it would fetch each input from L2
// once for every tap, and do little with it. Here a block keeps a slab of the filters in shared memory, and
// goes through tiles of the result's planes. Each step brings in the tile's halo, for one tap along the depth
// and up to 32 channels.
#pragma once

#include "arch/sm80.cuh"
#include "common/epilogue.cuh"

namespace ingot {

template <class Config, class Problem>
class NarrowVolume {
  using Index = typename Problem::Index;
  using Window = typename Problem::Window;
  // A warp makes Config::rows rows of 16 pixels, which share their loads.
  static constexpr int kWarpsAcross = Config::tile_w / 16,
                       kTileH = Config::threads / 32 / kWarpsAcross * Config::rows;
  static constexpr int kReachH = (Window::taps_h - 1) * Window::dilation_h + 1;
  static constexpr int kHaloH = (kTileH - 1) * Window::stride_h + kReachH;
  static constexpr int kHaloW =
      (Config::tile_w - 1) * Window::stride_w + (Window::taps_w - 1) * Window::dilation_w + 1;
  // Along k lie chunks of 8 channels, tap by tap within a row of the window.
  static constexpr int kChunks = Config::step_channels / 8, kRowChunks = Window::taps_w * kChunks;
  static constexpr int kParts = Window::channels / Config::step_channels, kSteps = Window::taps_d * kParts;
  static constexpr int kPitch = (kChunks | 1) * 16;  // odd, so that eight pixels cover all banks
  static constexpr int kStageBytes = kHaloH * kHaloW * kPitch,
                       kStepChunks = Window::taps_h * kRowChunks * Config::slab;
  static_assert(2 * kStageBytes + kSteps * kStepChunks * 16 <= Config::shared_bytes);
  // The filters are so ordered that a lane's sums are runs of this many neighbours.
  static constexpr int kRun = Config::slab % 32 == 0 ? 8 : 4;

  struct Tile {
    Index image, plane, top, left;
  };
  using Sums = float[Config::rows][Config::slab / 8][4];

 public:
  INGOT_DEVICE explicit NarrowVolume(const Problem& problem)
      : problem_(problem),
        first_filter_(block_index() % problem.slabs() * Config::slab),
        lane_(thread_index() % 32),
        top_(thread_index() / 32 / kWarpsAcross * Config::rows),
        left_(thread_index() / 32 % kWarpsAcross * 16) {}

  INGOT_DEVICE void run() const {
    const Index tiles = problem_.images() * problem_.out_planes() * tiles_down() * tiles_across();
    const Index first = block_index() / problem_.slabs(), stride = block_count() / problem_.slabs();
    let_later_kernels_start();
    if constexpr (Config::weights_are_settled) copy_weights();
    wait_for_earlier_kernels();
    if constexpr (!Config::weights_are_settled) copy_weights();
    Tile tile = tile_at(first);
    u32 stage = 0;
    copy_halo(tile, 0, stage);
    INGOT_ROLLED
    for (Index i = first; i < tiles; i += stride) {
      const Tile next = tile_at(i + stride);
      Sums sums = {};
      INGOT_ROLLED
      for (u32 step = 0; step < kSteps; ++step, stage ^= 1) {
        const bool is_last = step + 1 == kSteps;
        wait_for_copies<0>();
        sync_block();
        if (!is_last || i + stride < tiles)
          copy_halo(is_last ? next : tile, is_last ? 0 : step + 1, stage ^ 1);
        multiply(sums, step, stage);
      }
      finish_tile(sums, tile);
      tile = next;
    }
  }

 private:
  INGOT_DEVICE Index tiles_down() const { return blocks_of<Index>(problem_.out_height(), kTileH); }
  INGOT_DEVICE Index tiles_across() const { return blocks_of<Index>(problem_.out_width(), Config::tile_w); }
  INGOT_DEVICE Tile tile_at(Index i) const {
    const Index plane = i / tiles_across() / tiles_down();
    return {plane / problem_.out_planes(), plane % problem_.out_planes(),
            i / tiles_across() % tiles_down() * kTileH, i % tiles_across() * Config::tile_w};
  }
  static INGOT_DEVICE u32 halo(u32 stage) { return shared_address(shared_memory()) + stage * kStageBytes; }
  static INGOT_DEVICE u32 weights(u32 step) { return halo(2) + step * kStepChunks * 16; }

  // As [step, row of taps, chunk, column of the product]. The first halo's copies commit these too.
  INGOT_DEVICE void copy_weights() const {
    for (u32 i = thread_index(); i < kSteps * kStepChunks; i += Config::threads) {
      const u32 chunk = i % kChunks, tap = i / kChunks % (Window::taps_h * Window::taps_w);
      const u32 column = i / (kStepChunks / Config::slab) % Config::slab, step = i / kStepChunks;
      const Index filter = first_filter_ + column / (4 * kRun) * 4 * kRun + column % 8 / 2 * kRun +
                           column % (4 * kRun) / 8 * 2 + column % 2;
      const bool is_real = filter < problem_.filters();
      const Index offset =
          problem_.weights_offset(is_real ? filter : 0, step / kParts * Window::taps_h * Window::taps_w + tap,
                                  (step % kParts * kChunks + chunk) * 8);
      copy_async(weights(step) + ((tap * kChunks + chunk) * Config::slab + column) * 16,
                 problem_.weights() + offset, is_real ? 16 : 0);
    }
  }

  INGOT_DEVICE void copy_halo(const Tile& tile, u32 step, u32 stage) const {
    // A coordinate before the start wraps around, so one comparison guards both ends.
    const Index z = tile.plane * Window::stride_d + step / kParts * Window::dilation_d - Window::pad_d;
    constexpr u32 kCopies = kHaloH * kHaloW * kChunks;
    INGOT_UNROLL
    for (u32 first = 0; first < kCopies; first += Config::threads) {
      const u32 i = first + thread_index(), pixel = i / kChunks, chunk = i % kChunks;
      const Index y = tile.top * Window::stride_h + pixel / kHaloW - Window::pad_h,
                  x = tile.left * Window::stride_w + pixel % kHaloW - Window::pad_w;
      const bool is_inside = z < problem_.planes() && y < problem_.height() && x < problem_.width();
      const Index offset = problem_.input_offset(tile.image, z, y, x, (step % kParts * kChunks + chunk) * 8);
      if (i < kCopies)
        copy_async(halo(stage) + pixel * kPitch + chunk * 16, problem_.input() + (is_inside ? offset : 0),
                   is_inside ? 16 : 0);
    }
    commit_copies();
  }

  // From the first pixel under a row of the window.
  static INGOT_DEVICE constexpr u32 offset_of(int chunk) {
    return chunk / kChunks * Window::dilation_w * kPitch + chunk % kChunks * 16;
  }

  INGOT_DEVICE void multiply(Sums& sums, u32 step, u32 stage) const {
    const u32 pixels =
        halo(stage) + (top_ * Window::stride_h * kHaloW + (left_ + lane_ % 16) * Window::stride_w) * kPitch;
    const u32 columns = weights(step) + (lane_ / 16 * 8 + lane_ % 8) * 16;
    INGOT_UNROLL
    for (int low = 0; low < kRowChunks; low += 2) {
      // Where a row's chunks are odd in number, both operands end with zeros.
      const int high = smaller(low + 1, kRowChunks - 1);
      u32 b[Window::taps_h][Config::slab / 16][4];
      INGOT_UNROLL
      for (int y = 0; y < (Config::rows - 1) * Window::stride_h + kReachH; ++y) {
        u32 a[4];
        bool is_loaded = false;
        INGOT_UNROLL
        for (int row = 0; row < Config::rows; ++row) {
          const int offset = y - row * Window::stride_h, tap = offset / Window::dilation_h;
          if (offset < 0 || offset >= kReachH || offset % Window::dilation_h != 0) continue;
          if (!is_loaded)
            load_matrices(a, pixels + y * kHaloW * kPitch + (lane_ < 16 ? offset_of(low) : offset_of(high)));
          is_loaded = true;
          INGOT_UNROLL
          for (int n = 0; n < Config::slab / 16; ++n) {
            auto& own = b[tap][n];
            if (row == 0)
              load_matrices(
                  own,
                  columns +
                      ((tap * kRowChunks + (lane_ / 8 % 2 == 0 ? low : high)) * Config::slab + n * 16) * 16);
            if (high == low) a[2] = a[3] = own[1] = own[3] = 0;
            mma<typename Config::Half>(sums[row][2 * n], a, own[0], own[1]);
            mma<typename Config::Half>(sums[row][2 * n + 1], a, own[2], own[3]);
          }
        }
      }
    }
  }

  INGOT_DEVICE void finish_tile(const Sums& sums, const Tile& tile) const {
    constexpr int kLanes = Problem::lanes;
    INGOT_UNROLL
    for (int held = 0; held < Config::slab / 4; held += kLanes) {
      const Index filter = first_filter_ + held / kRun * 4 * kRun + lane_ % 4 * kRun + held % kRun;
      if (filter >= problem_.filters()) continue;
      const auto y = [&](int i) -> Index { return tile.top + top_ + i / 2; };
      const auto x = [&](int i) -> Index { return tile.left + left_ + i % 2 * 8 + lane_ / 4; };
      // Before any store, so that a bias loads once.
      const auto fetched = each_lane<2 * Config::rows>([&](int i) {
        return problem_.fetch(tile.image, tile.plane, smaller<Index>(y(i), problem_.out_height() - 1),
                              smaller<Index>(x(i), problem_.out_width() - 1), filter);
      });
      INGOT_UNROLL
      for (int i = 0; i < 2 * Config::rows; ++i) {
        const auto values =
            each_lane<kLanes>([&](int j) { return sums[i / 2][(held + j) / 2][i % 2 * 2 + (held + j) % 2]; });
        if (y(i) < problem_.out_height() && x(i) < problem_.out_width())
          finish(problem_, values, fetched.lane[i], tile.image, tile.plane, y(i), x(i), filter);
      }
    }
  }

  const Problem& problem_;
  Index first_filter_;
  u32 lane_, top_, left_;  // the warp's place in the tile
};

template <class Config, class Problem>
INGOT_DEVICE void narrow_volume(const Problem& problem) {
  NarrowVolume<Config, Problem>(problem).run();
}

}  // namespace ingot
