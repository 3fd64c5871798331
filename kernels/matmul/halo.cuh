// Convolution of few channels or few filters, in images and volumes. A matmul's tiles would fetch each pixel
// once for every tap, in rows that are mostly empty. Here a block brings a tile of the input, with its halo,
// into shared memory once, and gathers each tap's pixels from there. It keeps the weights of its slab of
// filters, and walks through many tiles. A step of the ring is one plane of taps and one slice of the
// channels.
//
// Before a max pooling, tiles overlap as its windows do, and their results go no further than shared memory.
#pragma once

#include "common/epilogue.cuh"
#include "matmul/halo_inputs.cuh"
#include "matmul/owned_filters.cuh"

namespace ingot {

// `Cores` multiplies a warp's blocks of 16 pixels with two chunks of the weights: see halo_sm80.cuh.
template <class Cores, class Inputs, class Config, class Problem>
class HaloConvolution {
  using Index = typename Problem::Index;
  using Window = typename Problem::Window;
  using Element = typename Config::Element;
  using Pool = typename Config::Pool;  // of single pixels, unless it `exists`
  static constexpr int kSlab = Config::slab, kBlocks = Config::row_blocks;
  using Sums = typename Accumulator<Element>::Type[kBlocks][kSlab / 2];

  static constexpr int kChunks = Inputs::taps * Inputs::chunks_in_tap, kDepths = blocks_of(kChunks, 2);
  static constexpr int kSteps = Window::taps_d * Config::slices, kWeightBytes = kDepths * 2 * kSlab * 16;
  static constexpr int kHaloBytes = blocks_of(Inputs::bytes, 16) * 16, kHalosAt = kSteps * kWeightBytes;
  static constexpr int kResultsAt = kHalosAt + Config::stages * kHaloBytes;
  static_assert(kResultsAt + Config::threads / 2 * kBlocks * Pool::pitch <= Config::shared_bytes);
  // The pixels of a tile after pooling.
  static constexpr int kDown = (Config::tile_h - Pool::taps_h) / Pool::stride_h + 1,
                       kAcross = (Config::tile_w - Pool::taps_w) / Pool::stride_w + 1;
  static constexpr int kLanes = Problem::lanes, kOwn = kLanes > 8 ? kLanes : kSlab % 32 == 0 ? 8 : 4;
  static_assert(kOwn % kLanes == 0 && kSlab % (4 * kOwn) == 0);
  using Owned = OwnedFilters<kOwn>;

  struct Tile {
    Index image, down, across;  // each plane of a volume counts as an image

    // Of the convolution's results. They wrap around within the pooling's padding.
    INGOT_DEVICE Index top() const { return down * kDown * Pool::stride_h - Pool::pad_h; }
    INGOT_DEVICE Index left() const { return across * kAcross * Pool::stride_w - Pool::pad_w; }
  };

 public:
  INGOT_DEVICE explicit HaloConvolution(const Problem& problem)
      : problem_(problem),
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
    for (u32 ahead = 0; ahead < Config::stages - 1; ++ahead)
      Inputs::end_fill(start_fill(ahead), halo_of(ahead));
    Index count = 0;
    INGOT_ROLLED
    for (Index i = first_tile_; i < tiles_; i += tile_stride_) {
      Sums sums = {};
      INGOT_ROLLED
      for (u32 step = 0; step < kSteps; ++step, ++count) {
        wait_for_copies<Config::stages - 2>();
        Cores::publish_copies();
        sync_block();
        const auto loaded = start_fill(count + Config::stages - 1);
        multiply(sums, halo_of(count), step);
        Inputs::end_fill(loaded, halo_of(count + Config::stages - 1));
      }
      const Tile tile = tile_at(i);
      finish_tile(sums, tile);
      if constexpr (Pool::exists) sync_block(), pool_tile(tile);
    }
  }

 private:
  INGOT_DEVICE Index tiles_down() const { return blocks_of<Index>(problem_.final_height(), kDown); }
  INGOT_DEVICE Index tiles_across() const { return blocks_of<Index>(problem_.final_width(), kAcross); }
  INGOT_DEVICE Tile tile_at(Index i) const {
    if (problem_.backwards()) i = tiles_ - 1 - i;
    return {i / tiles_across() / tiles_down(), i / tiles_across() % tiles_down(), i % tiles_across()};
  }
  static INGOT_DEVICE u32 first_pixel(int block) { return (thread_index() / 32 * kBlocks + block) * 16; }
  // Of the block's step of that number, counted over all its tiles.
  static INGOT_DEVICE u32 halo_of(Index count) { return kHalosAt + count % Config::stages * kHaloBytes; }

  // They lie as [step, chunk, filter], with zeros past the last chunk, filter and channel.
  INGOT_DEVICE void copy_weights() const {
    INGOT_ROLLED
    for (u32 i = thread_index(); i < kSteps * kDepths * 2 * kSlab; i += Config::threads) {
      const u32 step = i / (2 * kSlab) / kDepths, chunk = i / (2 * kSlab) % kDepths * 2 + i % 2,
                place = i / 2 % kSlab, channel = chunk % Inputs::chunks_in_tap * (16 / sizeof(Element));
      const Index filter = first_filter_ + Owned::in_column(place);
      const bool exists = chunk < kChunks && filter < problem_.filters();
      const Index offset = problem_.weights_offset(
          filter, step / Config::slices * Inputs::taps + chunk / Inputs::chunks_in_tap,
          step % Config::slices * Config::slice + channel);
      copy_async(shared_address(shared_memory()) + step * kWeightBytes + (chunk * kSlab + place) * 16,
                 problem_.weights() + (exists ? offset : 0),
                 exists ? bytes_before<Element, u32>(channel, Config::slice) : 0);
    }
  }

  INGOT_DEVICE typename Inputs::Loaded start_fill(Index count) const {
    typename Inputs::Loaded loaded{};
    if (const Index i = first_tile_ + count / kSteps * tile_stride_; i < tiles_) {
      const u32 step = count % kSteps;
      const Tile tile = tile_at(i);
      const Index plane = tile.image % problem_.out_planes() * Window::stride_d +
                          step / Config::slices * Window::dilation_d - Window::pad_d;
      loaded = Inputs::start_fill(
          problem_,
          {tile.image / problem_.out_planes(), plane, tile.top() * Window::stride_h - Window::pad_h,
           tile.left() * Window::stride_w - Window::pad_w, step % Config::slices * Config::slice},
          halo_of(count));
    }
    commit_copies();
    return loaded;
  }

  INGOT_DEVICE void multiply(Sums& sums, u32 halo, u32 step) const {
    typename Inputs::Block blocks[kBlocks];
    INGOT_UNROLL
    for (int block = 0; block < kBlocks; ++block) blocks[block].locate(halo, first_pixel(block));
    const auto weights = Cores::template locate<kSlab>(shared_address(shared_memory()) + step * kWeightBytes);
    Cores::settle(sums);
    INGOT_UNROLL
    for (int depth = 0; depth < kDepths; ++depth) {
      u32 pixels[kBlocks][4];
      INGOT_UNROLL
      for (int block = 0; block < kBlocks; ++block) blocks[block].load(pixels[block], depth);
      Cores::template multiply<Element>(sums, pixels, weights, depth * 2 * kSlab);
    }
    Cores::settle(sums);
  }

  INGOT_DEVICE void finish_tile(const Sums& sums, const Tile& tile) const {
    const auto pixel_of = [](int row) { return first_pixel(row / 2) + row % 2 * 8 + WarpLanes::first_row(); };
    Index y[2 * kBlocks], x[2 * kBlocks];
    bool exists[2 * kBlocks];
    INGOT_UNROLL
    for (int row = 0; row < 2 * kBlocks; ++row) {
      const u32 pixel = pixel_of(row);
      y[row] = tile.top() + pixel / Config::tile_w, x[row] = tile.left() + pixel % Config::tile_w;
      exists[row] = pixel < Config::tile_h * Config::tile_w && y[row] < problem_.out_height() &&
                    x[row] < problem_.out_width();
      if (!exists[row]) y[row] = x[row] = 0;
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
        if constexpr (Pool::exists) {
          keep(pixel_of(row), Owned::of_lane(own), exists[row], values, fetched[row]);
        } else if (exists[row]) {
          finish(problem_, values, fetched[row], tile.image, y[row], x[row], filter);
        }
      }
    }
  }

  // Eight halves of a pixel, rounded as if they were stored.
  static INGOT_DEVICE Vec<u32, 4>& kept(u32 pixel, u32 filter) {
    return *reinterpret_cast<Vec<u32, 4>*>(shared_memory() + kResultsAt + pixel * Pool::pitch + filter * 2);
  }

  INGOT_DEVICE void keep(u32 pixel, u32 filter, bool exists, const Vec<float, 8>& sums,
                         const typename Problem::Fetched& fetched) const {
    using Half = typename Pool::Half;
    const auto results = each_lane<8>([&](int i) { return problem_.epilogue(sums.lane[i], fetched, i); });
    const Vec<u32, 4> words = pack_words<Half>(results);
    const u32 padding = __builtin_bit_cast(u32, splat<2>(convert<Half>(-infinity())));
    kept(pixel, filter) = each_lane<4>([&](int i) { return exists ? words.lane[i] : padding; });
    if constexpr (Pool::checks_overflow) {
      if (exists && overflows_f16(results)) problem_.report_unpooled_overflow();
    }
  }

  INGOT_DEVICE void pool_tile(const Tile& tile) const {
    using Half = typename Pool::Half;
    INGOT_UNROLL
    for (u32 done = 0; done < kDown * kAcross * kSlab / 8; done += Config::threads) {
      const u32 i = done + thread_index(), own = i % (kSlab / 8) * 8, pixel = i / (kSlab / 8);
      const Index y = tile.down * kDown + pixel / kAcross, x = tile.across * kAcross + pixel % kAcross,
                  filter = first_filter_ + own;
      if (pixel >= kDown * kAcross || y >= problem_.final_height() || x >= problem_.final_width() ||
          filter >= problem_.filters())
        continue;
      const auto fetched = problem_.pooled_fetch(tile.image, y, x, filter);
      const u32 corner = pixel / kAcross * Pool::stride_h * Config::tile_w + pixel % kAcross * Pool::stride_w;
      Vec<u32, 4> most = kept(corner, own);
      INGOT_UNROLL
      for (int tap = 1; tap < Pool::taps_h * Pool::taps_w; ++tap) {
        const Vec<u32, 4> next = kept(corner + tap / Pool::taps_w * Config::tile_w + tap % Pool::taps_w, own);
        most = each_lane<4>([&](int j) { return greater_halves<Half>(most.lane[j], next.lane[j]); });
      }
      problem_.write(tile.image, y, x, filter, each_lane<8>([&](int j) {
                       return problem_.pooled_epilogue(from_pair<Half>(most.lane[j / 2], j % 2), fetched, j);
                     }));
    }
  }

  const Problem& problem_;
  Index first_filter_, first_tile_, tile_stride_, tiles_;
};

template <class Cores, class Config, class Problem>
INGOT_DEVICE void convolve_halos(const Problem& problem) {
  if constexpr (Config::gathers) {
    HaloConvolution<Cores, DenseHalo<Config, Problem>, Config, Problem>(problem).run();
  } else {
    HaloConvolution<Cores, ChunkedHalo<Config, Problem>, Config, Problem>(problem).run();
  }
}

}  // namespace ingot
