// Squeeze-and-excite in two launches, over [images, pixels, channels] views. A block takes a slice of an
// image's channels, in a chunk of its pixels.
//
// The mean and the first linear layer commute, so `squeeze` multiplies its own sums by its columns of that
// layer. `excite` adds those parts up, applies its rows of the second layer, and scales its elements.
#pragma once

#include "common/epilogue.cuh"
#include "common/reducers.cuh"

namespace ingot {

// A block's share of a weight, in registers. Config::team threads share each row.
template <class Config, class Problem, int kRows, int kDepth>
class HeldWeights {
 public:
  // Those of the block are `rows` by `depth`, from this row and column on.
  INGOT_DEVICE HeldWeights(const Problem& problem, u32 first_row, u32 rows, u32 first_column, u32 depth)
      : rows_(rows), depth_(depth) {
    INGOT_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      for_each_vector(pass, [&](int step, u32 at) {
        weights_[pass][step] = problem.weight(first_row + row_of(pass), first_column + at);
      });
    }
  }

  // Hands `take` each row and its product with the vector.
  template <class Take>
  INGOT_DEVICE void multiply(const float* vector, Take take) const {
    INGOT_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      float sum = 0;
      for_each_vector(pass, [&](int step, u32 at) {
        INGOT_UNROLL
        for (int i = 0; i < Config::weight_lanes; ++i)
          sum += widen(weights_[pass][step].lane[i]) * vector[at + i];
      });
      sum = combine_threads<Sum<float>, Config::team>(sum);
      if (row_of(pass) < rows_ && thread_index() % Config::team == 0) take(row_of(pass), sum);
    }
  }

 private:
  static constexpr int kTeams = Config::threads / Config::team, kStride = Config::team * Config::weight_lanes;
  static constexpr int kPasses = (kRows + kTeams - 1) / kTeams, kSteps = (kDepth + kStride - 1) / kStride;

  static INGOT_DEVICE u32 row_of(int pass) { return pass * kTeams + thread_index() / Config::team; }

  template <class Function>
  INGOT_DEVICE void for_each_vector(int pass, Function function) const {
    INGOT_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const u32 at = step * kStride + thread_index() % Config::team * Config::weight_lanes;
      if (row_of(pass) < rows_ && at < depth_) function(step, at);
    }
  }

  u32 rows_, depth_;
  decltype(Problem{}.weight(0, 0)) weights_[kPasses][kSteps] = {};
};

// A thread has one vector of the slice's channels, in every `stride`-th pixel.
template <class Config, class Problem>
struct SliceShare {
  using Index = typename Problem::Index;
  static constexpr u32 kWidth = Config::across * Problem::lanes, kDown = Config::threads / Config::across;
  static constexpr u32 kSlices = (Config::channels + kWidth - 1) / kWidth;
  static constexpr int kLoads = 4;  // in flight

  Index image, part;  // `part` counts an image's blocks
  u32 first_channel, width, row, column;
  Index first_pixel, stride, end;

  INGOT_DEVICE explicit SliceShare(const Problem& problem)
      : image(block_index() / (kSlices * problem.chunks())),
        part(block_index() % (kSlices * problem.chunks())),
        first_channel(part % kSlices * kWidth),
        width(smaller<u32>(kWidth, Config::channels - first_channel)),
        row(thread_index() / Config::across),
        column(thread_index() % Config::across * Problem::lanes),
        first_pixel(part / kSlices * kDown + row),
        stride(problem.chunks() * kDown),
        end(is_spare() ? 0 : problem.pixels()) {}

  INGOT_DEVICE bool is_spare() const { return row >= kDown || column >= width; }
  INGOT_DEVICE u32 channel() const { return first_channel + column; }

  // The next kLoads of its pixels.
  template <class Function>
  INGOT_DEVICE void for_each_pixel(Index from, Function function) const {
    INGOT_UNROLL
    for (int slot = 0; slot < kLoads; ++slot) {
      if (from + slot * stride < end) function(slot, from + slot * stride);
    }
  }
};

template <class Config, class Problem>
INGOT_DEVICE void squeeze(const Problem& problem) {
  using Index = typename Problem::Index;
  using Share = SliceShare<Config, Problem>;
  const Share mine(problem);
  let_later_kernels_start();
  const HeldWeights<Config, Problem, Config::hidden, Share::kWidth> weights(problem, 0, Config::hidden,
                                                                            mine.first_channel, mine.width);
  wait_for_earlier_kernels();

  auto sums = splat<Problem::lanes>(0.0F);
  for (Index from = mine.first_pixel; from < mine.end; from += Share::kLoads * mine.stride) {
    decltype(problem.input(0, 0, 0)) values[Share::kLoads] = {};
    mine.for_each_pixel(from, [&](int slot, Index pixel) {
      values[slot] = problem.input(mine.image, pixel, mine.channel());
    });
    INGOT_UNROLL
    for (int slot = 0; slot < Share::kLoads; ++slot) add_scaled(sums, values[slot], 1.0F);
  }

  auto* shared = reinterpret_cast<float*>(shared_memory());
  reinterpret_cast<decltype(sums)*>(shared)[thread_index()] = sums;
  sync_block();
  if (const u32 column = thread_index(); column < Share::kWidth) {
    float total = 0;
    for (u32 row = 0; row < Share::kDown; ++row) total += shared[row * Share::kWidth + column];
    shared[column] = total;
  }
  sync_block();
  weights.multiply(shared,
                   [&](u32 unit, float sum) { problem.write(mine.image, mine.part, unit, splat<1>(sum)); });
}

// The results of the first layer, from the parts that `squeeze` stored.
template <class Config, class Problem>
INGOT_DEVICE void find_hidden(const Problem& problem, typename Problem::Index image, float* hidden) {
  using Index = typename Problem::Index;
  constexpr int kTeam = Config::hidden_team;
  const u32 member = thread_index() % kTeam;
  for (u32 first = 0; first < Config::hidden; first += Config::threads / kTeam) {
    const u32 wanted = first + thread_index() / kTeam, unit = smaller<u32>(wanted, Config::hidden - 1);
    const auto fetched = problem.hidden_fetch(image, unit);
    float sum = 0;
    for (Index part = member; part < problem.parts(); part += kTeam)
      sum += problem.part(image, part, unit).lane[0];
    sum = combine_threads<Sum<float>, kTeam>(sum) / static_cast<float>(problem.squeezed_pixels());
    if (wanted == unit && member == 0) hidden[unit] = problem.hidden_epilogue(sum, fetched, 0);
  }
}

template <class Config, class Problem>
INGOT_DEVICE void excite(const Problem& problem) {
  using Index = typename Problem::Index;
  using Share = SliceShare<Config, Problem>;
  const Share mine(problem);
  let_later_kernels_start();
  const HeldWeights<Config, Problem, Share::kWidth, Config::hidden> weights(problem, mine.first_channel,
                                                                            mine.width, 0, Config::hidden);
  wait_for_earlier_kernels();

  // The first operands arrive while the gates are made.
  decltype(problem.fetch(0, 0, 0)) fetched[Share::kLoads] = {};
  const auto fetch = [&](int slot, Index pixel) {
    fetched[slot] = problem.fetch(mine.image, pixel, mine.channel());
  };
  mine.for_each_pixel(mine.first_pixel, fetch);
  const u32 column = mine.is_spare() ? 0 : mine.column;
  const auto biases = problem.gate_fetch(mine.image, mine.first_channel + column);

  auto *hidden = reinterpret_cast<float*>(shared_memory()), *sums = hidden + Config::hidden;
  find_hidden<Config>(problem, mine.image, hidden);
  sync_block();
  weights.multiply(hidden, [&](u32 channel, float sum) { sums[channel] = sum; });
  sync_block();
  const auto gates =
      each_lane<Problem::lanes>([&](int i) { return problem.gate_epilogue(sums[column + i], biases, i); });

  for (Index from = mine.first_pixel; from < mine.end;) {
    mine.for_each_pixel(from, [&](int slot, Index pixel) {
      finish(problem, gates, fetched[slot], mine.image, pixel, mine.channel());
    });
    from += Share::kLoads * mine.stride;
    mine.for_each_pixel(from, fetch);
  }
}

}  // namespace ingot
