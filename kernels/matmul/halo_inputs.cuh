// How a tile of the input, with its halo, reaches shared memory in halo.cuh, and leaves it as the left
// operand. Along k lie *chunks* of 16 bytes, and one multiplication takes two: a *depth*.
//
// A fill starts before a step's multiplications and ends after them. A coordinate before the start of the
// image wraps around, so one comparison guards both ends.
#pragma once

#include "arch/sm80.cuh"
#include "common/lanes.cuh"

namespace ingot {

template <class Index>
struct HaloCorner {
  Index image, plane, top, left, channel;
};

// The inputs along one side that so many results read.
INGOT_DEVICE constexpr int span_of(int results, int stride, int taps, int dilation = 1) {
  return (results - 1) * stride + (taps - 1) * dilation + 1;
}

// Pixels of whole chunks, which ldmatrix gathers for each tap.
template <class Config, class Problem>
class ChunkedHalo {
  using Index = typename Problem::Index;
  using Window = typename Problem::Window;
  static constexpr int kInChunk = 16 / sizeof(typename Config::Element);
  static constexpr int kHeight =
                           span_of(Config::tile_h, Window::stride_h, Window::taps_h, Window::dilation_h),
                       kWidth = span_of(Config::tile_w, Window::stride_w, Window::taps_w, Window::dilation_w);

 public:
  static constexpr int taps = Window::taps_h * Window::taps_w, chunks_in_tap = Config::slice / kInChunk;
  static constexpr int bytes = kHeight * kWidth * Config::pitch;
  struct Loaded {};

  static INGOT_DEVICE Loaded start_fill(const Problem& problem, const HaloCorner<Index>& corner, u32 to) {
    constexpr u32 kAtOnce = Config::threads / chunks_in_tap;
    const u32 chunk = thread_index() % chunks_in_tap, first = thread_index() / chunks_in_tap;
    const bool has_plane = corner.plane < problem.planes();
    INGOT_UNROLL
    for (u32 done = 0; done < kHeight * kWidth; done += kAtOnce) {
      const u32 pixel = done + first;
      const Index y = corner.top + pixel / kWidth, x = corner.left + pixel % kWidth;
      const bool is_inside = has_plane && y < problem.height() && x < problem.width();
      const Index offset =
          problem.input_offset(corner.image, corner.plane, y, x, corner.channel + chunk * kInChunk);
      if (first < smaller<u32>(kAtOnce, kHeight * kWidth - done))
        copy_async(shared_address(shared_memory()) + to + pixel * Config::pitch + chunk * 16,
                   problem.input() + (is_inside ? offset : 0), is_inside ? 16 : 0);
    }
    return {};
  }

  static INGOT_DEVICE void end_fill(const Loaded& /*loaded*/, u32 /*to*/) {}

  // A warp's 16 pixels, from `first` on.
  class Block {
   public:
    INGOT_DEVICE void locate(u32 halo, u32 first) {
      const u32 pixel = smaller<u32>(first + thread_index() % 16, Config::tile_h * Config::tile_w - 1);
      corner_ =
          shared_address(shared_memory()) + halo +
          (pixel / Config::tile_w * Window::stride_h * kWidth + pixel % Config::tile_w * Window::stride_w) *
              Config::pitch;
    }

    INGOT_DEVICE void load(u32 (&operand)[4], int depth) const {
      const u32 first = offset_of(2 * depth);
      load_matrices(operand, corner_ + first + thread_index() % 32 / 16 * (offset_of(2 * depth + 1) - first));
      if (2 * depth + 1 == taps * chunks_in_tap) operand[2] = operand[3] = 0;
    }

   private:
    static INGOT_DEVICE constexpr u32 offset_of(int chunk) {
      const int last = smaller(chunk, taps * chunks_in_tap - 1), tap = last / chunks_in_tap;
      return (tap / Window::taps_w * Window::dilation_h * kWidth +
              tap % Window::taps_w * Window::dilation_w) *
                 Config::pitch +
             last % chunks_in_tap * 16;
    }

    u32 corner_;
  };
};

// A stem's pixels are no whole chunks. Its rows lie densely, so that a row of taps is one run of halves,
// which counts as one tap. Lanes read those by the word. Where every other window starts within a word, a
// second copy of the rows lies one element further on.
template <class Config, class Problem>
class DenseHalo {
  using Index = typename Problem::Index;
  using Window = typename Problem::Window;
  static constexpr int kChannels = Config::slice / Window::taps_w, kStep = Window::stride_w * kChannels;
  static constexpr int kHeight = span_of(Config::tile_h, Window::stride_h, Window::taps_h),
                       kRow = span_of(Config::tile_w, Window::stride_w, Window::taps_w) * kChannels;
  static constexpr bool kHasTwin = kStep % 2 != 0;
  static constexpr int kTwinAt = blocks_of(kHeight * Config::pitch, 128) * 128 + 64;  // in the other banks

  // So many threads share a row, and each keeps its columns of it while it goes down.
  static constexpr int kAcross = smaller(Config::threads, kRow <= 32    ? 32
                                                          : kRow <= 64  ? 64
                                                          : kRow <= 128 ? 128
                                                                        : 256);
  static constexpr int kColumns = blocks_of(kRow, kAcross), kDown = Config::threads / kAcross;
  static constexpr int kLoads = blocks_of(kHeight, kDown),
                       kRounds = blocks_of(kLoads, blocks_of(20, kColumns)),
                       kTogether = blocks_of(kLoads, kRounds);

 public:
  static constexpr int taps = Window::taps_h, chunks_in_tap = blocks_of(Config::slice, 8);
  static constexpr int bytes = (kHasTwin ? kTwinAt : 0) + kHeight * Config::pitch;
  struct Loaded {
    u32 values[kColumns][kTogether];
  };

  // The loads of a round wait for memory together. Those of the first do so while the block multiplies.
  static INGOT_DEVICE Loaded start_fill(const Problem& problem, const HaloCorner<Index>& corner, u32 to) {
    INGOT_ROLLED
    for (u32 round = 1; round < kRounds; ++round) end_fill(load_round(problem, corner, round), to, round);
    return load_round(problem, corner, 0);
  }

  static INGOT_DEVICE void end_fill(const Loaded& loaded, u32 to, u32 round = 0) {
    INGOT_UNROLL
    for (u32 i = 0; i < kColumns * kTogether; ++i) {
      const u32 row = first_row(round) + i % kTogether * kDown, element = element_of(i / kTogether);
      if (row >= kHeight || element >= kRow) continue;
      u16* place = reinterpret_cast<u16*>(shared_memory() + to + row * Config::pitch) + element;
      place[0] = loaded.values[i / kTogether][i % kTogether];
      if constexpr (kHasTwin) place[kTwinAt / 2 + 1] = loaded.values[i / kTogether][i % kTogether];
    }
  }

  class Block {
   public:
    INGOT_DEVICE void locate(u32 halo, u32 first) {
      INGOT_UNROLL
      for (u32 i = 0; i < 2; ++i) {
        const u32 pixel =
            smaller<u32>(first + WarpLanes::first_row() + i * 8, Config::tile_h * Config::tile_w - 1);
        const u32 start = pixel % Config::tile_w * kStep;
        corners_[i] = halo + pixel / Config::tile_w * Window::stride_h * Config::pitch +
                      (start + WarpLanes::first_column()) * 2 + start % 2 * (kTwinAt + 2);
      }
    }

    // What follows a row of taps has weights of zero, but may be no number.
    INGOT_DEVICE void load(u32 (&operand)[4], int depth) const {
      const u32 last = (chunks_in_tap - 1) * 8 + WarpLanes::first_column();
      const u32 kept = (last < Config::slice ? 0xffffU : 0) | (last + 1 < Config::slice ? 0xffff0000U : 0);
      INGOT_UNROLL
      for (int i = 0; i < 4; ++i) {
        const int tap = (2 * depth + i / 2) / chunks_in_tap, chunk = (2 * depth + i / 2) % chunks_in_tap;
        operand[i] = tap < taps ? load_shared<u32>(corners_[i % 2] + tap * Config::pitch + chunk * 16) : 0;
        if (chunk + 1 == chunks_in_tap) operand[i] &= kept;
      }
    }

   private:
    u32 corners_[2];
  };

 private:
  static INGOT_DEVICE u32 first_row(u32 round) {
    return round * kTogether * kDown + thread_index() % Config::threads / kAcross;
  }
  static INGOT_DEVICE u32 element_of(u32 column) { return column * kAcross + thread_index() % kAcross; }

  static INGOT_DEVICE Loaded load_round(const Problem& problem, const HaloCorner<Index>& corner, u32 round) {
    using Offset = typename Problem::Offset;
    Loaded loaded{};
    INGOT_UNROLL
    for (u32 column = 0; column < kColumns; ++column) {
      const u32 element = element_of(column);
      const Index x = corner.left + element / kChannels, top = corner.top + first_row(round);
      const bool exists = element < kRow && corner.plane < problem.planes() && x < problem.width();
      const Index height = exists ? problem.height() : 0;
      const Offset first = problem.input_offset(corner.image, corner.plane, top, x, element % kChannels);
      INGOT_UNROLL
      for (u32 i = 0; i < kTogether; ++i) {
        if (top + i * kDown < height)
          loaded.values[column][i] =
              load_global(problem.input() + first + i64{i} * kDown * problem.row_stride()).bits;
      }
    }
    return loaded;
  }
};

}  // namespace ingot
