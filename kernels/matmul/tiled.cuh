// Matmul and convolution on mma and MFMA. `Cores` is as in cores_sm80.cuh.
#pragma once

#include "common/epilogue.cuh"
#include "common/lanes.cuh"
#include "matmul/tile_order.cuh"
#include "window/window.cuh"

namespace ingot {

// Where a byte of a tile's row lies. Any eight rows then cover all banks.
template <int kRowBytes>
INGOT_DEVICE u32 swizzled(u32 row, u32 byte) {
  const u32 offset = row * kRowBytes + byte;
  return offset ^ (offset / 128 % (kRowBytes / 16) * 16);
}

// One thread's share of the copies, walking along k. A convolution's k is its taps, then the channels of
// the group that is its batch. Taps start at whole chunks, so several narrow ones share a step.
template <class Cores, class Config, class Problem>
class TileLoader {
  using Index = typename Problem::Index;
  using Element = typename Config::Element;
  static constexpr int kChunks = Config::row_bytes / 16, kRowsAtOnce = Config::threads / kChunks;
  static constexpr int kRowsA = Config::tile_m / kRowsAtOnce, kRowsB = Config::tile_n / kRowsAtOnce;
  static constexpr int kChunk = 16 / sizeof(Element), kDepth = kChunks * kChunk;
  static constexpr bool kIsVolume = requires { Problem::Window::taps_d; };

 public:
  typename Cores::template Copies<kRowsA + kRowsB> copies;

  // Under split-k, `matrix` counts the parts of each batch's k.
  INGOT_DEVICE TileLoader(const Problem& problem, Index matrix, Index m0, Index n0)
      : problem_(problem),
        place_(swizzled<Config::row_bytes>(thread_index() / kChunks, thread_index() % kChunks * 16)),
        k_(thread_index() % kChunks * kChunk) {
    const Index batch = matrix / Config::split_k, part = matrix % Config::split_k;
    steps_ = blocks_of<Index>(tap_pitch() * problem.taps(), kDepth);
    if constexpr (Config::split_k > 1) {
      // The cuts do not depend on the tile, so the tuner can compare the partial sums of its candidates.
      constexpr Index kSteps = Config::split_bytes / Config::row_bytes;
      const Index units = blocks_of(steps_, kSteps), first = units * part / Config::split_k * kSteps;
      steps_ = smaller<Index>(units * (part + 1) / Config::split_k * kSteps, steps_) - first;
      k_ += first * kDepth;
    }
    if constexpr (Config::convolution) tap_ = k_ / tap_pitch(), k_ %= tap_pitch();
    // Rows past the end repeat the last: their results are never stored.
    INGOT_UNROLL
    for (int i = 0; i < kRowsA; ++i) {
      const Index row = smaller<Index>(m0 + thread_index() / kChunks + i * kRowsAtOnce, problem.m() - 1);
      if constexpr (Config::convolution) {
        const Tap<typename Problem::Window, Problem> corner(problem, row, 0, 0);
        if constexpr (kIsVolume) {
          front_[i] =
              corner.image % problem.out_planes() * Problem::Window::stride_d - Problem::Window::pad_d;
          a_[i] =
              problem.a_offset(corner.image / problem.out_planes(), front_[i], corner.row, corner.column, 0);
        } else {
          a_[i] = problem.a_offset(corner.image, corner.row, corner.column, batch * problem.depth());
        }
        top_[i] = corner.row, left_[i] = corner.column;
      } else {
        a_[i] = problem.a_offset(batch, row, 0);
      }
    }
    INGOT_UNROLL
    for (int i = 0; i < kRowsB; ++i) {
      const Index row = smaller<Index>(n0 + thread_index() / kChunks + i * kRowsAtOnce, problem.n() - 1);
      b_[i] = Config::convolution ? problem.b_offset(0, batch * problem.n() + row, 0)
                                  : problem.b_offset(batch, row, 0);
    }
  }

  INGOT_DEVICE Index steps() const { return steps_; }

  INGOT_DEVICE void load_next(u32 stage) {
    u32 bytes = 16;
    if constexpr (!Config::whole_steps)
      bytes = tap_ < problem_.taps() ? bytes_before<Element>(k_, problem_.depth()) : 0;
    Index z = 0, y = 0, x = 0, a_shift = k_, b_shift = k_;
    if constexpr (Config::convolution) {
      using Window = typename Problem::Window;
      y = tap_ / Window::taps_w * Window::dilation_h, x = tap_ % Window::taps_w * Window::dilation_w;
      if constexpr (kIsVolume) {
        z = tap_ / (Window::taps_w * Window::taps_h) * Window::dilation_d,
        y %= Window::taps_h * Window::dilation_h;
        a_shift = problem_.a_offset(0, z, y, x, 0) + k_;
      } else {
        a_shift = problem_.a_offset(0, y, x, 0) + k_;
      }
      b_shift = problem_.b_offset(tap_, 0, 0) + k_;
    }
    INGOT_UNROLL
    for (int i = 0; i < kRowsA; ++i) {
      bool inside = true;
      if constexpr (Config::convolution)
        inside = top_[i] + y < problem_.height() && left_[i] + x < problem_.width();
      if constexpr (kIsVolume) inside = inside && front_[i] + z < problem_.planes();
      copy(stage, i, problem_.a(), a_[i] + a_shift, inside ? bytes : 0);
    }
    INGOT_UNROLL
    for (int i = 0; i < kRowsB; ++i) copy(stage, kRowsA + i, problem_.b(), b_[i] + b_shift, bytes);
    if constexpr (Config::convolution) {
      tap_ += kDepth / tap_pitch(), k_ += kDepth % tap_pitch();
      if (k_ >= tap_pitch()) k_ -= tap_pitch(), ++tap_;
    } else {
      k_ += kDepth;
    }
  }

 private:
  INGOT_DEVICE Index tap_pitch() const { return blocks_of<Index>(problem_.depth(), kChunk) * kChunk; }

  INGOT_DEVICE void copy(u32 stage, int slot, const Element* base, Index offset, u32 bytes) {
    copies.start(slot, stage, place_ + slot * kRowsAtOnce * Config::row_bytes,
                 base + (bytes > 0 ? offset : 0), bytes);
  }

  const Problem& problem_;
  u32 place_;
  Index a_[kRowsA], b_[kRowsB], front_[kRowsA] = {}, top_[kRowsA] = {}, left_[kRowsA] = {};
  Index k_, tap_ = 0, steps_;
};

// 16 rows of sums pass through shared memory, so that each thread finishes whole vectors.
template <class Lanes, int kWidth, class Problem, class Index>
INGOT_DEVICE void finish_rows(const Problem& problem, const float (&sums)[kWidth / 16 * Lanes::held],
                              Index batch, Index m0, Index n0) {
  constexpr int kPitch = kWidth + Lanes::held, kLanes = Problem::lanes, kAcross = kWidth / kLanes;
  const u32 lane = thread_index() % Lanes::width;
  float* rows = reinterpret_cast<float*>(shared_memory()) + thread_index() / Lanes::width * 16 * kPitch;
  INGOT_UNROLL
  for (int i = 0; i < kWidth / 16 * Lanes::held; i += Lanes::run) {
    float* run = rows + (Lanes::row_of(i) * 8 + Lanes::first_row()) * kPitch + Lanes::column_of(i) +
                 Lanes::first_column();
    *reinterpret_cast<Vec<float, Lanes::run>*>(run) =
        each_lane<Lanes::run>([&](int j) { return sums[i + j]; });
  }
  Lanes::sync();
  constexpr int kRounds = blocks_of(16 * kAcross, Lanes::width), kTogether = smaller(kRounds, 4);
  INGOT_ROLLED
  for (int first = 0; first < kRounds; first += kTogether) {
    const auto for_each_vector = [&](auto function) {
      INGOT_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        const u32 at = (first + i) * Lanes::width + lane, row = at / kAcross, column = at % kAcross * kLanes;
        if (16 * kAcross < Lanes::width && row >= 16) continue;
        if (m0 + row < problem.m() && n0 + column < problem.n()) function(i, row, column);
      }
    };
    // All loads go before the first store, which the compiler must assume to overlap them.
    typename Problem::Fetched fetched[kTogether] = {};
    for_each_vector(
        [&](int i, u32 row, u32 column) { fetched[i] = problem.fetch(batch, m0 + row, n0 + column); });
    for_each_vector([&](int i, u32 row, u32 column) {
      const auto values = *reinterpret_cast<const Vec<float, kLanes>*>(rows + row * kPitch + column);
      finish(problem, values, fetched[i], batch, m0 + row, n0 + column);
    });
  }
  Lanes::sync();
}

template <class Cores, class Config, class Problem>
INGOT_DEVICE void tiled_matmul(const Problem& problem) {
  using Index = typename Problem::Index;
  using Lanes = typename Cores::Lanes;
  constexpr int kWarpM = Config::tile_m / Config::warps_m, kWarpN = Config::tile_n / Config::warps_n;
  constexpr int kStageBytes = (Config::tile_m + Config::tile_n) * Config::row_bytes;
  static_assert(Config::stages * kStageBytes <= Config::shared_bytes);
  static_assert(Config::threads / Lanes::width * 16 * (kWarpN + Lanes::held) * 4 <= Config::shared_bytes);
  const u32 warp = thread_index() / Lanes::width;
  const u32 warp_m = warp / Config::warps_n * kWarpM, warp_n = warp % Config::warps_n * kWarpN;
  const u32 rows = blocks_of<Index>(problem.m(), Config::tile_m),
            columns = blocks_of<Index>(problem.n(), Config::tile_n);
  const TilePlace tile = banded_tile<8>(Cores::tile_of_block(rows * columns), rows, columns);
  const Index batch = tile.batch, m0 = Index{tile.row} * Config::tile_m,
              n0 = Index{tile.column} * Config::tile_n;
  TileLoader<Cores, Config, Problem> loader(problem, batch, m0, n0);
  const Index steps = loader.steps();
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (Config::counted && m0 >= problem.live()) return;

  INGOT_UNROLL
  for (u32 step = 0; step < Config::stages - 1; ++step) {
    if (step < steps) loader.load_next(step * kStageBytes);
    loader.copies.commit();
  }
  float sums[kWarpM / 16][kWarpN / 16 * Lanes::held] = {};
  u32 reading = 0, writing = Config::stages - 1;
  INGOT_ROLLED
  for (Index step = 0; step < steps; ++step) {
    loader.copies.template wait<Config::stages - 2>();
    sync_block();
    INGOT_UNROLL
    for (int byte = 0; byte < Config::row_bytes; byte += Cores::step_bytes) {
      const auto from_row = [&](u32 first) {
        return [=](u32 row, u32 offset) {
          return reading * kStageBytes + first * Config::row_bytes +
                 swizzled<Config::row_bytes>(row, byte + offset);
        };
      };
      typename Cores::template Operand<true> a[kWarpM / 16];
      typename Cores::template Operand<false> b[kWarpN / 16];
      INGOT_UNROLL
      for (int i = 0; i < kWarpM / 16; ++i) a[i].load(from_row(warp_m + i * 16));
      INGOT_UNROLL
      for (int j = 0; j < kWarpN / 16; ++j) b[j].load(from_row(Config::tile_m + warp_n + j * 16));
      if (byte == 0) {
        if (step + Config::stages - 1 < steps) loader.load_next(writing * kStageBytes);
        loader.copies.commit();
      }
      INGOT_UNROLL
      for (int j = 0; j < kWarpN / 16; ++j) {
        INGOT_UNROLL
        for (int i = 0; i < kWarpM / 16; ++i) Cores::multiply(sums[i] + j * Lanes::held, a[i], b[j]);
      }
    }
    writing = reading;
    reading = reading + 1 == Config::stages ? 0 : reading + 1;
  }
  sync_block();
  INGOT_UNROLL
  for (int i = 0; i < kWarpM / 16; ++i) {
    using Sum = typename Accumulator<typename Config::Element>::Type;
    INGOT_UNROLL
    for (float& sum : sums[i]) sum = static_cast<float>(__builtin_bit_cast(Sum, sum));
    finish_rows<Lanes, kWarpN>(problem, sums[i], batch, m0 + warp_m + i * 16, n0 + warp_n);
  }
}

}  // namespace ingot
