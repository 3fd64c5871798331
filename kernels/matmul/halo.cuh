// Convolution of few channels or few filters, in images and volumes. A matmul's tiles would fetch each pixel
// once for every tap, in rows that are mostly empty. Here a block brings a tile of the input, with its halo,
// into shared memory once, and ldmatrix gathers each tap's pixels from there. It keeps the weights of its
// slab of filters, and walks through many tiles.
//
// A step of the ring is one plane of taps and one slice of the channels. Along k lie chunks of 8 channels.
// A stem's pixels are no whole chunks, so it `gathers` each row of taps, which then counts as one tap.
#pragma once

#include "arch/sm80.cuh"
#include "common/epilogue.cuh"
#include "common/lanes.cuh"
#include "matmul/owned_filters.cuh"

namespace ingot {

// `Cores` multiplies a warp's blocks of 16 pixels with two chunks of the weights: see halo_sm80.cuh.
template <class Cores, class Config, class Problem>
class HaloConvolution {
  using Index = typename Problem::Index;
  using Window = typename Problem::Window;
  using Half = typename Config::Half;
  static constexpr int kSlab = Config::slab, kBlocks = Config::row_blocks;
  using Sums = float[kBlocks][kSlab / 2];

  static constexpr int kTapsW = Config::gathers ? 1 : Window::taps_w, kTaps = Window::taps_h * kTapsW;
  static constexpr int kStrideW = Config::gathers ? 1 : Window::stride_w;
  static constexpr int kChunksInTap = blocks_of(Config::slice, 8), kChunks = kTaps * kChunksInTap;
  static constexpr int kDepths = blocks_of(kChunks, 2);  // of 16
  static constexpr int kSteps = Window::taps_d * Config::slices;
  static constexpr int kHaloH =
      (Config::tile_h - 1) * Window::stride_h + (Window::taps_h - 1) * Window::dilation_h + 1;
  static constexpr int kHaloW = (Config::tile_w - 1) * kStrideW + (kTapsW - 1) * Window::dilation_w + 1;
  static constexpr int kPitch = (kChunksInTap | 1) * 16;  // odd, so that eight pixels cover all banks
  static constexpr int kHaloBytes = kHaloH * kHaloW * kPitch, kWeightBytes = kDepths * 2 * kSlab * 16;
  static constexpr int kHalosAt = kSteps * kWeightBytes;
  static_assert(kHalosAt + Config::stages * kHaloBytes <= Config::shared_bytes);
  static constexpr int kOwn = kSlab % 32 == 0 ? 8 : 4, kLanes = Problem::lanes;
  static_assert(kOwn % kLanes == 0);
  using Owned = OwnedFilters<kOwn>;

  struct Tile {
    Index image, top, left;  // each plane of a volume counts as an image
  };

 public:
  INGOT_DEVICE explicit HaloConvolution(const Problem& problem)
      : problem_(problem),
        shared_(shared_address(shared_memory())),
        first_filter_(block_index() % problem.slabs() * kSlab),
        first_tile_(block_index() / problem.slabs()),
        tile_stride_(block_count() / problem.slabs()),
        tiles_(problem.images() * tiles_down() * tiles_across()) {}

  INGOT_DEVICE void run() {
    let_later_kernels_start();
    if constexpr (!Config::weights_are_settled) wait_for_earlier_kernels();
    copy_weights();
    if constexpr (Config::weights_are_settled) wait_for_earlier_kernels();

    INGOT_ROLLED
    for (u32 ahead = 0; ahead < Config::stages - 1; ++ahead) fill(ahead);
    Index count = 0;
    INGOT_ROLLED
    for (Index tile = first_tile_; tile < tiles_; tile += tile_stride_) {
      Sums sums = {};
      INGOT_ROLLED
      for (u32 step = 0; step < kSteps; ++step, ++count) {
        wait_for_copies<Config::stages - 2>();
        Cores::publish_copies();
        sync_block();
        fill(count + Config::stages - 1);
        multiply(sums, count % Config::stages, step);
      }
      finish_tile(sums, tile_at(tile));
    }
  }

 private:
  INGOT_DEVICE Index tiles_down() const { return blocks_of<Index>(problem_.out_height(), Config::tile_h); }
  INGOT_DEVICE Index tiles_across() const { return blocks_of<Index>(problem_.out_width(), Config::tile_w); }
  INGOT_DEVICE Tile tile_at(Index i) const {
    if (problem_.backwards()) i = tiles_ - 1 - i;
    return {i / tiles_across() / tiles_down(), i / tiles_across() % tiles_down() * Config::tile_h,
            i % tiles_across() * Config::tile_w};
  }
  static INGOT_DEVICE u32 first_pixel(int block) { return (thread_index() / 32 * kBlocks + block) * 16; }

  // They lie as [step, chunk, filter], with zeros past the last chunk, filter and channel.
  INGOT_DEVICE void copy_weights() const {
    INGOT_ROLLED
    for (u32 i = thread_index(); i < kSteps * kDepths * 2 * kSlab; i += Config::threads) {
      const u32 step = i / (2 * kSlab) / kDepths, chunk = i / (2 * kSlab) % kDepths * 2 + i % 2,
                place = i / 2 % kSlab, channel = chunk % kChunksInTap * 8;
      const Index filter = first_filter_ + Owned::in_column(place);
      const bool exists = chunk < kChunks && filter < problem_.filters();
      const Index offset =
          problem_.weights_offset(filter, step / Config::slices * kTaps + chunk / kChunksInTap,
                                  step % Config::slices * Config::slice + channel);
      copy_async(shared_ + step * kWeightBytes + (chunk * kSlab + place) * 16,
                 problem_.weights() + (exists ? offset : 0),
                 exists ? bytes_before<Half, u32>(channel, Config::slice) : 0);
    }
  }

  // The block's step of that number, counted over all its tiles.
  INGOT_DEVICE void fill(Index count) const {
    if (const Index i = first_tile_ + count / kSteps * tile_stride_; i < tiles_) {
      const u32 step = count % kSteps, stage = count % Config::stages;
      const Tile tile = tile_at(i);
      const Index plane = tile.image % problem_.out_planes() * Window::stride_d +
                          step / Config::slices * Window::dilation_d - Window::pad_d;
      const Tile corner{tile.image / problem_.out_planes(), tile.top * Window::stride_h - Window::pad_h,
                        tile.left * Window::stride_w - Window::pad_w};
      if constexpr (Config::gathers) {
        gather_halo(corner, plane, kHalosAt + stage * kHaloBytes);
      } else {
        copy_halo(corner, plane, step % Config::slices * Config::slice, kHalosAt + stage * kHaloBytes);
      }
    }
    commit_copies();
  }

  // A coordinate before the start wraps around, so one comparison guards both ends.
  INGOT_DEVICE void copy_halo(const Tile& corner, Index plane, Index channel, u32 to) const {
    constexpr u32 kAtOnce = Config::threads / kChunksInTap;
    const u32 chunk = thread_index() % kChunksInTap, first = thread_index() / kChunksInTap;
    const bool has_plane = plane < problem_.planes();
    INGOT_UNROLL
    for (u32 done = 0; done < kHaloH * kHaloW; done += kAtOnce) {
      const u32 pixel = done + first;
      const Index y = corner.top + pixel / kHaloW, x = corner.left + pixel % kHaloW;
      const bool is_inside = has_plane && y < problem_.height() && x < problem_.width();
      const Index offset = problem_.input_offset(corner.image, plane, y, x, channel + chunk * 8);
      if (first < smaller<u32>(kAtOnce, kHaloH * kHaloW - done))
        copy_async(shared_ + to + pixel * kPitch + chunk * 16, problem_.input() + (is_inside ? offset : 0),
                   is_inside ? 16 : 0);
    }
  }

  // All loads of a round go before its first store, so that they wait for memory together.
  INGOT_DEVICE void gather_halo(const Tile& corner, Index plane, u32 to) const {
    constexpr int kChannels = Config::slice / Window::taps_w,
                  kRounds = blocks_of(kHaloH * kHaloW, Config::threads);
    constexpr int kTogether = smaller(kRounds, blocks_of(32, Config::slice));
    INGOT_ROLLED
    for (u32 first = thread_index(); first < kHaloH * kHaloW; first += kTogether * Config::threads) {
      Vec<Half, 8> chunks[kTogether][kChunksInTap] = {};
      INGOT_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        const u32 place = first + i * Config::threads;
        const Index y = corner.top + place / kHaloW;
        const bool has_row = place < kHaloH * kHaloW && plane < problem_.planes() && y < problem_.height();
        INGOT_UNROLL
        for (int tap = 0; tap < Window::taps_w; ++tap) {
          const Index x = corner.left + place % kHaloW * Window::stride_w + tap * Window::dilation_w;
          if (!has_row || x >= problem_.width()) continue;
          const Half* pixel = problem_.input() + problem_.input_offset(corner.image, plane, y, x, 0);
          INGOT_UNROLL
          for (int c = 0, k = tap * kChannels; c < kChannels; ++c, ++k)
            chunks[i][k / 8].lane[k % 8] = load_global(pixel + problem_.input_offset(0, 0, 0, 0, c));
        }
      }
      INGOT_UNROLL
      for (int i = 0; i < kTogether * kChunksInTap; ++i) {
        if (const u32 place = first + i / kChunksInTap * Config::threads; place < kHaloH * kHaloW) {
          *reinterpret_cast<Vec<u32, 4>*>(shared_memory() + to + place * kPitch + i % kChunksInTap * 16) =
              __builtin_bit_cast(Vec<u32, 4>, chunks[i / kChunksInTap][i % kChunksInTap]);
        }
      }
    }
  }

  // From the first channel of a window's corner.
  static INGOT_DEVICE constexpr u32 offset_of(int chunk) {
    const int tap = smaller(chunk, kChunks - 1) / kChunksInTap;
    return (tap / kTapsW * Window::dilation_h * kHaloW + tap % kTapsW * Window::dilation_w) * kPitch +
           smaller(chunk, kChunks - 1) % kChunksInTap * 16;
  }

  INGOT_DEVICE void multiply(Sums& sums, u32 stage, u32 step) const {
    const u32 lane = thread_index() % 32;
    u32 corners[kBlocks];
    INGOT_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      const u32 pixel = smaller<u32>(first_pixel(block) + lane % 16, Config::tile_h * Config::tile_w - 1);
      corners[block] =
          shared_ + kHalosAt + stage * kHaloBytes +
          (pixel / Config::tile_w * Window::stride_h * kHaloW + pixel % Config::tile_w * kStrideW) * kPitch;
    }
    const auto weights = Cores::template locate<kSlab>(shared_ + step * kWeightBytes);
    Cores::settle(sums);
    INGOT_UNROLL
    for (int depth = 0; depth < kDepths; ++depth) {
      u32 pixels[kBlocks][4];
      const u32 offset = offset_of(2 * depth) + lane / 16 * (offset_of(2 * depth + 1) - offset_of(2 * depth));
      INGOT_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        load_matrices(pixels[block], corners[block] + offset);
        if (2 * depth + 1 == kChunks) pixels[block][2] = pixels[block][3] = 0;
      }
      Cores::template multiply<Half>(sums, pixels, weights, depth * 2 * kSlab);
    }
    Cores::settle(sums);
  }

  INGOT_DEVICE void finish_tile(const Sums& sums, const Tile& tile) const {
    const u32 lane = thread_index() % 32;
    Index y[2 * kBlocks], x[2 * kBlocks];
    bool exists[2 * kBlocks];
    INGOT_UNROLL
    for (int row = 0; row < 2 * kBlocks; ++row) {
      const u32 pixel = first_pixel(row / 2) + row % 2 * 8 + lane / 4;
      y[row] = tile.top + pixel / Config::tile_w, x[row] = tile.left + pixel % Config::tile_w;
      exists[row] = pixel < Config::tile_h * Config::tile_w && y[row] < problem_.out_height() &&
                    x[row] < problem_.out_width();
      if (!exists[row]) y[row] = tile.top, x[row] = tile.left;
    }
    INGOT_UNROLL
    for (int own = 0; own < kSlab / 4; own += kLanes) {
      const Index filter = first_filter_ + Owned::of_lane(own);
      if (filter >= problem_.filters()) continue;
      // All loads go before the first store, which the compiler must assume to overlap them.
      typename Problem::Fetched fetched[2 * kBlocks];
      INGOT_UNROLL
      for (int row = 0; row < 2 * kBlocks; ++row)
        fetched[row] = problem_.fetch(tile.image, y[row], x[row], filter);
      INGOT_UNROLL
      for (int row = 0; row < 2 * kBlocks; ++row) {
        const auto values = Owned::template sums_of<kLanes>(sums[row / 2], own, row % 2);
        if (exists[row]) finish(problem_, values, fetched[row], tile.image, y[row], x[row], filter);
      }
    }
  }

  const Problem& problem_;
  u32 shared_;
  Index first_filter_, first_tile_, tile_stride_, tiles_;
};

}  // namespace ingot
