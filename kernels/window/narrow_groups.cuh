// Convolution in groups of 4 to 48 channels, on mma. A block brings a tile of the image, with its halo, into
// shared memory once, for a slab of several groups. Each warp keeps the weights of 16 filters in registers,
// and ldmatrix gathers each tap's pixels. No product mixes two groups, so an infinity stays in its own.
#pragma once

#include "arch/sm80.cuh"
#include "common/epilogue.cuh"

namespace ingot {

template <class Config, class Problem>
class NarrowGroups {
  using Index = typename Problem::Index;
  using Window = typename Problem::Window;
  using Half = typename Config::Half;
  static constexpr int kChannels = Window::group_channels, kFilters = Window::group_filters;
  // Along k lie chunks of 8 channels, tap by tap. With groups of 4, a chunk holds two groups.
  static constexpr int kChunksInTap = blocks_of(kChannels, 8),
                       kChunks = Window::taps_h * Window::taps_w * kChunksInTap;
  static constexpr int kDepths = blocks_of(kChunks, 2);  // of 16
  static constexpr int kHaloH =
      (Config::tile_h - 1) * Window::stride_h + (Window::taps_h - 1) * Window::dilation_h + 1;
  static constexpr int kHaloW =
      (Config::tile_w - 1) * Window::stride_w + (Window::taps_w - 1) * Window::dilation_w + 1;
  static constexpr int kSlabChunks = Config::slab / kFilters * kChannels / 8;
  static constexpr int kPitch = (kSlabChunks | 1) * 16;  // odd, so that eight pixels cover all banks
  static constexpr int kStageBytes = kHaloH * kHaloW * kPitch, kStages = Config::tiles_each > 1 ? 2 : 1;
  static constexpr int kWarpsAcross = Config::slab / 16, kWarpsDown = Config::threads / 32 / kWarpsAcross;
  static constexpr int kPixels = Config::tile_h * Config::tile_w, kSumsPitch = 24;
  static_assert(kStages * kStageBytes + Config::threads / 32 * 16 * kSumsPitch * 4 <= Config::shared_bytes);

  struct Tile {
    Index image, top, left;
  };

 public:
  INGOT_DEVICE explicit NarrowGroups(const Problem& problem)
      : problem_(problem),
        slab_(block_index() % problem.slabs()),
        lane_(thread_index() % 32),
        warp_(thread_index() / 32) {}

  INGOT_DEVICE void run() {
    const Index first = block_index() / problem_.slabs() * Config::tiles_each;
    const Index end =
        smaller<Index>(first + Config::tiles_each, problem_.images() * tiles_down() * tiles_across());
    let_later_kernels_start();
    if constexpr (Config::weights_are_settled) load_weights();
    wait_for_earlier_kernels();
    copy_tile(tile_at(first), 0);
    if constexpr (!Config::weights_are_settled) load_weights();
    INGOT_ROLLED
    for (Index i = first; i < end; ++i) {
      const u32 stage = (i - first) % kStages;
      wait_for_copies<0>();
      sync_block();
      if (kStages > 1 && i + 1 < end) copy_tile(tile_at(i + 1), stage ^ 1);
      const Tile tile = tile_at(i);
      INGOT_ROLLED
      for (u32 pixel = warp_ / kWarpsAcross * 16; pixel < kPixels; pixel += kWarpsDown * 16)
        convolve(tile, stage, pixel);
    }
  }

 private:
  INGOT_DEVICE Index tiles_down() const { return blocks_of<Index>(problem_.out_height(), Config::tile_h); }
  INGOT_DEVICE Index tiles_across() const { return blocks_of<Index>(problem_.out_width(), Config::tile_w); }
  INGOT_DEVICE Tile tile_at(Index i) const {
    return {i / tiles_across() / tiles_down(), i / tiles_across() % tiles_down() * Config::tile_h,
            i % tiles_across() * Config::tile_w};
  }
  // The first of the warp's filters, within the slab.
  INGOT_DEVICE u32 first_filter() const { return warp_ % kWarpsAcross * 16; }

  // From a pixel's first channel of a group.
  static INGOT_DEVICE constexpr u32 offset_of(int chunk) {
    const int tap = smaller(chunk, kChunks - 1) / kChunksInTap;
    return (tap / Window::taps_w * Window::dilation_h * kHaloW + tap % Window::taps_w * Window::dilation_w) *
               kPitch +
           smaller(chunk, kChunks - 1) % kChunksInTap * 16;
  }

  INGOT_DEVICE void load_weights() {
    INGOT_UNROLL
    for (int i = 0; i < 2 * 2 * kDepths; ++i) {
      const int half = i % 2, chunk = i / 2;
      const Index filter = slab_ * Config::slab + first_filter() + half * 8 + lane_ / 4;
      weights_[half][chunk] =
          chunk >= kChunks
              ? 0
              : __builtin_bit_cast(u32,
                                   problem_.weights(filter, chunk / kChunksInTap,
                                                    (chunk % kChunksInTap * 8 + lane_ % 4 * 2) % kChannels));
    }
  }

  INGOT_DEVICE void copy_tile(const Tile& tile, u32 stage) const {
    for (u32 i = thread_index(); i < kHaloH * kHaloW * kSlabChunks; i += Config::threads) {
      const u32 pixel = i / kSlabChunks, chunk = i % kSlabChunks;
      const Index y = tile.top * Window::stride_h + pixel / kHaloW - Window::pad_h,
                  x = tile.left * Window::stride_w + pixel % kHaloW - Window::pad_w;
      const bool is_inside = y < problem_.height() && x < problem_.width();
      const Index offset =
          is_inside ? problem_.input_offset(tile.image, y, x, (slab_ * kSlabChunks + chunk) * 8) : 0;
      copy_async(shared_address(shared_memory()) + stage * kStageBytes + pixel * kPitch + chunk * 16,
                 problem_.input() + offset, is_inside ? 16 : 0);
    }
    commit_copies();
  }

  // For groups of 4, each product sees one group's channels, and a lane keeps the sums of the group whose
  // filters it holds.
  INGOT_DEVICE void multiply(float (&sums)[2][4], const u32 (&pixels)[4], const u32* weights) const {
    INGOT_UNROLL
    for (u32 group = 0; group < (kChannels == 4 ? 2 : 1); ++group) {
      u32 own[4];
      INGOT_UNROLL
      for (int i = 0; i < 4; ++i) own[i] = kChannels != 4 || lane_ / 2 % 2 == group ? pixels[i] : 0;
      mma<Half>(sums[group], own, weights[0], weights[1]);
    }
  }

  // 16 pixels of the tile, from `first` on.
  INGOT_DEVICE void convolve(const Tile& tile, u32 stage, u32 first) const {
    const u32 pixel = smaller<u32>(first + lane_ % 16, kPixels - 1);
    const u32 corner =
        shared_address(shared_memory()) + stage * kStageBytes +
        (pixel / Config::tile_w * Window::stride_h * kHaloW + pixel % Config::tile_w * Window::stride_w) *
            kPitch;
    float sums[2][2][4] = {};
    INGOT_UNROLL
    for (int depth = 0; depth < kDepths; ++depth) {
      u32 pixels[4];
      INGOT_UNROLL
      for (int half = 0; half < 2; ++half) {
        if (half == 0 || kFilters % 16 != 0) {
          const u32 group = (first_filter() + half * 8) / kFilters;
          load_matrices(pixels, corner + group * kChannels * 2 +
                                    (lane_ < 16 ? offset_of(2 * depth) : offset_of(2 * depth + 1)));
          if (2 * depth + 1 == kChunks) pixels[2] = pixels[3] = 0;
        }
        multiply(sums[half], pixels, weights_[half] + 2 * depth);
      }
    }

    // Through shared memory, so that each lane finishes eight filters of one pixel.
    float* rows = reinterpret_cast<float*>(shared_memory() + kStages * kStageBytes) + warp_ * 16 * kSumsPitch;
    const bool keeps_second = kChannels == 4 && lane_ / 2 % 2 == 1;
    sync_warp();
    INGOT_UNROLL
    for (int i = 0; i < 4; ++i) {
      *reinterpret_cast<Vec<float, 2>*>(rows + (i % 2 * 8 + lane_ / 4) * kSumsPitch + i / 2 * 8 +
                                        lane_ % 4 * 2) = each_lane<2>([&](int j) {
        return keeps_second ? sums[i / 2][1][i % 2 * 2 + j] : sums[i / 2][0][i % 2 * 2 + j];
      });
    }
    sync_warp();
    const u32 own = first + lane_ / 2;
    const Index y = tile.top + own / Config::tile_w, x = tile.left + own % Config::tile_w;
    if (own >= kPixels || y >= problem_.out_height() || x >= problem_.out_width()) return;
    INGOT_UNROLL
    for (u32 column = lane_ % 2 * 8, i = 0; i < 8 / Problem::lanes; column += Problem::lanes, ++i) {
      const Index filter = slab_ * Config::slab + first_filter() + column;
      finish(problem_,
             *reinterpret_cast<const Vec<float, Problem::lanes>*>(rows + lane_ / 2 * kSumsPitch + column),
             problem_.fetch(tile.image, y, x, filter), tile.image, y, x, filter);
    }
  }

  const Problem& problem_;
  Index slab_;
  u32 lane_, warp_;
  u32 weights_[2][2 * kDepths];  // for each 8 filters
};

template <class Config, class Problem>
INGOT_DEVICE void narrow_groups(const Problem& problem) {
  NarrowGroups<Config, Problem>(problem).run();
}

}  // namespace ingot
