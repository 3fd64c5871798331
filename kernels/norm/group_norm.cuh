// Group norm of a large channels-last [images, pixels, channels] view, in two launches. A group is too narrow
// to be read alone, so a block takes a slab of whole groups, over a chunk of the pixels.
//
// Statistics are centred at every level, and means count from the group's first element, so that a large mean
// costs no digits.
#pragma once

#include "common/epilogue.cuh"
#include "common/reducers.cuh"

namespace ingot {

struct Moments {
  float count, mean, squares;  // the squares are of distances from the mean
};

// Of all the parts together. A warp calls it as a whole.
template <class Part>
INGOT_DEVICE Moments merge_moments(u32 parts, Part part) {
  const u32 lane = thread_index() % 32;
  const auto total = [](float value) { return combine_threads<Sum<float>, 32>(value); };
  float count = 0, sum = 0, squares = 0;
  for (u32 i = lane; i < parts; i += 32) {
    const Moments each = part(i);
    count += each.count, sum += each.count * each.mean;
  }
  count = total(count);
  const float mean = total(sum) / maximum(count, 1.0F);
  for (u32 i = lane; i < parts; i += 32) {
    const Moments each = part(i);
    squares += each.squares + each.count * (each.mean - mean) * (each.mean - mean);
  }
  return {count, mean, total(squares)};
}

// Each thread has one vector of channels, in every `rows`-th pixel of the chunk.
template <class Config, class Problem>
class Slab {
 public:
  using Index = typename Problem::Index;
  static constexpr int kLanes = Problem::lanes, kWidth = Config::groups * Config::group_width;
  static constexpr int kRows = Config::threads / (kWidth / kLanes), kWarps = Config::threads / 32;

  INGOT_DEVICE explicit Slab(const Problem& problem)
      : problem_(problem),
        image_(block_index() / Config::slabs / problem.chunks()),
        chunk_(block_index() / Config::slabs % problem.chunks()),
        first_group_(block_index() % Config::slabs * Config::groups),
        row_(thread_index() / (kWidth / kLanes)),
        column_(thread_index() % (kWidth / kLanes) * kLanes) {
    const Index length = blocks_of(problem.pixels(), problem.chunks());
    begin_ = smaller(chunk_ * length, problem.pixels());
    end_ = smaller(begin_ + length, problem.pixels());
    let_later_kernels_start();
    wait_for_earlier_kernels();
    origins_ = each_lane<kLanes>([&](int i) { return problem.origin(image_, first_group_ + group_of(i)); });
  }

  // Has one warp call `use(group, moments)` for each group of the slab. With Config::reads_cells, each
  // element is the mean of a cell of the real input, whose variance adds to the whole's.
  template <class Use>
  INGOT_DEVICE void measure(Use use) const {
    Vec<float, kLanes> first = origins_, sums = {}, squares = {};
    if (row_ < kRows && begin_ + row_ < end_) first = read(begin_ + row_);
    Vec<float, kLanes> within = {};
    for_each_pixel([&](Index pixel, const Vec<float, kLanes>& values) {
      if constexpr (Config::reads_cells)
        add_scaled(within, problem_.variance(image_, pixel, channel()), 1.0F);
      INGOT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const float distance = values.lane[i] - first.lane[i];
        sums.lane[i] += distance, squares.lane[i] += distance * distance;
      }
    });
    auto* shares = reinterpret_cast<Vec<float, 2>*>(shared_memory()) + Config::groups;
    if (row_ < kRows) {
      const float share = 1 / maximum(pixels_in(row_), 1.0F);
      INGOT_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const float mean = sums.lane[i] * share;
        shares[row_ * kWidth + column_ + i] = {
            first.lane[i] - origins_.lane[i] + mean,
            maximum(squares.lane[i] - sums.lane[i] * mean, 0.0F) + within.lane[i]};
      }
    }
    sync_block();
    for (u32 group = thread_index() / 32; group < Config::groups; group += kWarps) {
      use(group, merge_moments(kRows * Config::group_width, [&](u32 i) {
            const u32 row = i / Config::group_width;
            const auto each = shares[row * kWidth + group * Config::group_width + i % Config::group_width];
            return Moments{pixels_in(row), each.lane[0], each.lane[1]};
          }));
    }
  }

  INGOT_DEVICE void store(u32 group, const Moments& moments) const {
    const Vec<float, 4> values{moments.count, moments.mean, moments.squares, 0};
    if (thread_index() % 32 == 0) problem_.write(image_, first_group_ + group, chunk_, 0, values);
  }

  // As `measure`, from what an earlier launch stored for each chunk.
  template <class Use>
  INGOT_DEVICE void gather(Use use) const {
    for (u32 group = thread_index() / 32; group < Config::groups; group += kWarps) {
      use(group, merge_moments(problem_.stored_chunks(), [&](u32 chunk) {
            const Vec<float, 4> each = problem_.stored(image_, first_group_ + group, chunk, 0);
            return Moments{each.lane[0], each.lane[1], each.lane[2]};
          }));
    }
  }

  // `scalings` has each group's mean and inverse deviation.
  INGOT_DEVICE void write(const Vec<float, 2>* scalings) const {
    const auto own = each_lane<kLanes>([&](int i) { return scalings[group_of(i)]; });
    const auto first_fetched = problem_.fetch(image_, 0, channel());
    for_each_pixel([&](Index pixel, const Vec<float, kLanes>& values) {
      const auto results = each_lane<kLanes>([&](int i) {
        return (values.lane[i] - origins_.lane[i] - own.lane[i].lane[0]) * own.lane[i].lane[1];
      });
      finish(problem_, results,
             Config::fetches_once ? first_fetched : problem_.fetch(image_, pixel, channel()), image_, pixel,
             channel());
    });
  }

 private:
  INGOT_DEVICE u32 group_of(int lane) const { return (column_ + lane) / Config::group_width; }
  INGOT_DEVICE Index channel() const { return first_group_ * Config::group_width + column_; }
  INGOT_DEVICE auto read(Index pixel) const { return widen_lanes(problem_.input(image_, pixel, channel())); }
  INGOT_DEVICE float pixels_in(u32 row) const {
    return static_cast<float>((end_ - begin_ + kRows - 1 - row) / kRows);
  }

  // Several loads are under way before the first is used.
  template <class Function>
  INGOT_DEVICE void for_each_pixel(Function function) const {
    constexpr int kAhead = 4;
    if (row_ >= kRows) return;
    for (Index pixel = begin_ + row_; pixel < end_; pixel += kAhead * kRows) {
      const auto loaded = each_lane<kAhead>([&](int i) {
        return problem_.input(image_, smaller<Index>(pixel + i * kRows, end_ - 1), channel());
      });
      INGOT_UNROLL
      for (int i = 0; i < kAhead; ++i) {
        if (pixel + i * kRows < end_) function(pixel + i * kRows, widen_lanes(loaded.lane[i]));
      }
    }
  }

  const Problem& problem_;
  Index image_, chunk_, begin_ = 0, end_ = 0;
  u32 first_group_, row_, column_;
  Vec<float, kLanes> origins_;
};

template <class Config, class Problem>
INGOT_DEVICE void group_moments(const Problem& problem) {
  const Slab<Config, Problem> slab(problem);
  slab.measure([&](u32 group, const Moments& moments) { slab.store(group, moments); });
}

template <class Config, class Problem>
INGOT_DEVICE void group_norm(const Problem& problem) {
  const Slab<Config, Problem> slab(problem);
  auto* scalings = reinterpret_cast<Vec<float, 2>*>(shared_memory());
  slab.gather([&](u32 group, const Moments& moments) {
    if (thread_index() % 32 == 0)
      scalings[group] = {moments.mean, rsqrt(moments.squares / moments.count + Config::epsilon)};
  });
  sync_block();
  slab.write(scalings);
}

}  // namespace ingot
