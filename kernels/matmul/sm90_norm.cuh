// Both ends of a layer or RMS norm that has no launch. One matmul stores the moments of the rows that it
// writes. Others read those rows as they are, and their epilogues apply the norm:
//
//   norm(x) w = (x w - mean * column sums of w) / deviation
#pragma once

#include "matmul/row_moments.cuh"
#include "matmul/sm90_scheduler.cuh"

namespace ingot {

template <class Half>
INGOT_DEVICE Vec<float, 2> unpack_halves(u32 pair) {
  return {to_float(Half{static_cast<u16>(pair)}), to_float(Half{static_cast<u16>(pair >> 16)})};
}

// Of the rounded results in two neighbouring blocks of 16 x 16, whose first row and column are given.
template <class Half, class Problem>
INGOT_DEVICE void store_moments(const Problem& problem, const u32 (&left)[4], const u32 (&right)[4], u32 row,
                                u32 column, u32 lane) {
  const auto moments = each_lane<2>([&](int i) {
    const Vec<float, 2> values[4] = {unpack_halves<Half>(left[i]), unpack_halves<Half>(left[i + 2]),
                                     unpack_halves<Half>(right[i]), unpack_halves<Half>(right[i + 2])};
    float sum = 0, squares = 0;
    INGOT_UNROLL
    for (const auto& pair : values) sum += pair.lane[0] + pair.lane[1];
    const float mean = combine_threads<Sum<float>, 4>(sum) * (1.0F / kPartWidth);
    INGOT_UNROLL
    for (int j = 0; j < 8; ++j) {
      const float distance = values[j / 2].lane[j % 2] - mean;
      squares += distance * distance;
    }
    return Vec<float, 2>{mean, combine_threads<Sum<float>, 4>(squares)};
  });
  const u32 own_row = row + lane / 4 + lane % 2 * 8;
  // By value: a choice between two references would put both into local memory.
  const auto own = each_lane<2>(
      [&](int i) { return lane % 2 == 0 ? +moments.lane[0].lane[i] : +moments.lane[1].lane[i]; });
  if (lane % 4 < 2 && own_row < problem.m() && column < problem.n())
    problem.write(column / kPartWidth, own_row, 0, own);
}

// For a group norm: the mean and variance of each cell of a strip that lies in shared memory. A cell is 16
// rows by `cell_width` columns, and a lane takes two of the columns.
template <class Config, class Problem>
INGOT_DEVICE void store_cell_moments(const Problem& problem, const char* strip, u32 row, u32 column,
                                     u32 lane) {
  using Options = typename Config::Epilogue;
  constexpr int kWidth = Config::layout.strip_width, kLanes = Options::cell_width / 2;
  constexpr float kShare = 1.0F / (16 * Options::cell_width);
  const auto values = each_lane<16>([&](int i) {
    const u32 offset = swizzled<kWidth>(i * kWidth * 2 + lane % (kWidth / 2) * 4);
    return unpack_halves<typename Config::Epilogue::Result>(*reinterpret_cast<const u32*>(strip + offset));
  });
  float sums[2] = {}, squares[2] = {};
  INGOT_UNROLL
  for (int i = 0; i < 32; ++i) sums[i % 2] += values.lane[i / 2].lane[i % 2];
  const float mean = combine_threads<Sum<float>, kLanes>(sums[0] + sums[1]) * kShare;
  INGOT_UNROLL
  for (int i = 0; i < 32; ++i) {
    const float distance = values.lane[i / 2].lane[i % 2] - mean;
    squares[i % 2] += distance * distance;
  }
  const float variance = combine_threads<Sum<float>, kLanes>(squares[0] + squares[1]) * kShare;
  column += lane * 2;
  if (lane % kLanes == 0 && lane < kWidth / 2 && row < problem.m() && column < problem.n()) {
    problem.write(0, row / 16, column / Options::cell_width, Vec<float, 1>{mean});
    problem.write(1, row / 16, column / Options::cell_width, Vec<float, 1>{variance});
  }
}

// The statistics of a thread's rows: two, 8 apart, in each block of 64.
template <class Config, class Problem>
class RowNorms {
  static constexpr MatmulLayout kLayout = Config::layout;
  using Options = typename Config::Epilogue;
  using Half = typename Config::Element;
  static constexpr int kRows = 2 * kLayout.row_blocks;

  static constexpr int kParts = Options::norm_parts;

 public:
  // Whether the loads can stay in flight while the first stages are multiplied.
  static constexpr bool holds_parts =
      kLayout.sums + kRows * kParts / 2 <= (kLayout.groups == 1 ? 144 : 100) && kRows * kParts <= 80;

  INGOT_DEVICE void request(const Problem& problem, Tile tile, u32 lane) {
    INGOT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      parts_[i].load(problem,
                     problem.first_row_of(tile.batch) +
                         smaller<typename Problem::Index>(tile.m + row_of(i, lane), problem.m() - 1));
      if constexpr (!holds_parts) shares_[i] = RowShare<kParts>(parts_[i]);
    }
  }

  // False if the stages need `centre`.
  INGOT_DEVICE bool check(u32 warp, u32 lane) {
    bool may_be_offset = false;
    INGOT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      if constexpr (holds_parts) shares_[i] = RowShare<kParts>(parts_[i]);
      may_be_offset |= shares_[i].excess > 0;
    }
    if constexpr (Options::norm_centres_a) centres_ = any_in_group(may_be_offset, warp, lane);
    return !centres_;
  }

  // Where a row's mean dwarfs its deviation, the subtraction in the epilogue would cancel all the digits of
  // the sum. So such rows, which are rare, lose their mean in shared memory first. That is exact.
  INGOT_DEVICE void centre(u32 stage, u32 warp, u32 lane) const {
    if (!Options::norm_centres_a || !centres_) return;
    const u32 first_row = warp / 4 % kLayout.tile_groups * kLayout.row_blocks * 64 + warp % 4 * 16;
    INGOT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const float origin = origin_of(shares_[i].merged()), factor = factor_of(origin);
      // The swizzle stays within a row.
      auto* pairs = reinterpret_cast<u32*>(shared_memory() + stage * kLayout.stage_bytes +
                                           (first_row + row_of(i, lane)) * kRowBytes);
      INGOT_ROLLED
      for (u32 j = lane % 4; j < kPanelWidth / 2; j += 4) {
        const auto values = unpack_halves<Half>(pairs[j]);
        pairs[j] = pack_halves<Half>((values.lane[0] - origin) * factor, (values.lane[1] - origin) * factor);
      }
    }
    fence_async_shared();
    sync_group<kLayout.groups>(warp);
  }

  // Turns the moments into what to subtract from each row, as the tensor cores saw it, and its scale.
  INGOT_DEVICE void settle() {
    INGOT_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Vec<float, 2> moments = shares_[i].merged();
      const float mean = moments.lane[0], variance = moments.lane[1];
      const float origin = origin_of(moments), factor = factor_of(origin);
      const float squares = Options::norm_is_rms ? variance + mean * mean : variance;
      moments_[i] = {(mean - origin) * factor,
                     rsqrt(squares + Options::epsilon) * (factor == 1 ? 1.0F : 2.0F)};
    }
  }

  INGOT_DEVICE Vec<float, 2> mean_and_scale(int i) const { return moments_[i]; }

 private:
  static INGOT_DEVICE u32 row_of(int i, u32 lane) { return i / 2 * 64 + i % 2 * 8 + lane / 4; }
  // The difference of two large halves may not fit a half.
  static INGOT_DEVICE float factor_of(float origin) { return absolute(origin) > 1 ? 0.5F : 1.0F; }

  // The barriers of the epilogue lie between one tile's votes and the next's.
  static INGOT_DEVICE bool any_in_group(bool vote, u32 warp, u32 lane) {
    const u32 any = ballot(vote);
    auto* votes = reinterpret_cast<u32*>(shared_memory() + kLayout.votes_at);
    if (lane == 0) votes[warp] = any;
    sync_group<kLayout.groups>(warp);
    const auto all = reinterpret_cast<const Vec<u32, 4>*>(votes)[warp / 4];
    return warp_uniform(all.lane[0] | all.lane[1] | all.lane[2] | all.lane[3]) != 0;
  }

  INGOT_DEVICE float origin_of(Vec<float, 2> moments) const {
    const float mean = moments.lane[0];
    return centres_ && mean * mean > kMostOffset * moments.lane[1] ? to_float(to_half<Half>(mean)) : 0;
  }

  RowParts<kParts> parts_[kRows];
  RowShare<kParts> shares_[kRows];
  Vec<float, 2> moments_[kRows];
  bool centres_ = false;
};

}  // namespace ingot
