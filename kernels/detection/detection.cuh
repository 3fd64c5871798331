// Non-maximum suppression and RoIAlign.
#pragma once

#include "common/reducers.cuh"
#include "map/map.cuh"

namespace ingot {

template <class Number>
struct Box {
  Number x1, y1, x2, y2;

  template <class Stored>
  static INGOT_DEVICE Box of(const Vec<Stored, 4>& corners) {
    return {widen(corners.lane[0]), widen(corners.lane[1]), widen(corners.lane[2]), widen(corners.lane[3])};
  }
  INGOT_DEVICE Number area() const { return (x2 - x1) * (y2 - y1); }
  // Intersection over union.
  INGOT_DEVICE Number overlap(const Box& other) const {
    const Number width = minimum(x2, other.x2) - maximum(x1, other.x1),
                 height = minimum(y2, other.y2) - maximum(y1, other.y1);
    const Number shared = maximum(width, Number{0}) * maximum(height, Number{0});
    return shared / (area() + other.area() - shared);
  }
};

// One block for each list of boxes. A warp settles the next 32 among themselves, and then the whole block
// strikes out the later boxes that those overlap.
template <class Config, class Problem>
INGOT_DEVICE void suppress(const Problem& problem) {
  using Index = typename Problem::Index;
  struct Candidate {
    Box<typename Config::Number> box;
    i64 group;
    u32 rivals;  // the earlier ones of its 32 that would suppress it, and itself if it is struck out
    INGOT_DEVICE bool suppresses(const Candidate& later) const {
      return group == later.group && box.overlap(later.box) > Config::threshold;
    }
  };
  auto* front = reinterpret_cast<Candidate*>(shared_memory());
  auto* alive = reinterpret_cast<bool*>(front + 32);
  const Index list = block_index(), count = problem.count(), thread = thread_index();
  const auto candidate_at = [&](Index i) {
    return Candidate{Box<typename Config::Number>::of(problem.box(list, i, 0)),
                     problem.group(list, i).lane[0], 0};
  };
  let_later_kernels_start();
  wait_for_earlier_kernels();

  // A list whose length depends on the data ends long before its bound.
  i64 end = 0;
  for (Index i = thread; i < count; i += Config::threads) {
    alive[i] = problem.group(list, i).lane[0] >= 0;
    if (alive[i]) {
      end = i + 1;
    } else {
      finish(problem, splat<1>(false), problem.fetch(list, i), list, i);
    }
  }
  const auto used = static_cast<Index>(combine_threads<Max<i64>, Config::threads>(end));
  for (Index first = 0; first < used; first += 32) {
    sync_block();
    const Index own = first + thread;
    if (thread < 32) {
      const bool is_alive = own < count && alive[own];
      front[thread] = is_alive ? candidate_at(own) : Candidate{{}, -1, 1U << thread};
      sync_warp();
      u32 rivals = 0;
      for (u32 i = 0; is_alive && i < thread; ++i) rivals |= front[i].suppresses(front[thread]) ? 1U << i : 0;
      sync_warp();
      front[thread].rivals |= rivals;
    }
    sync_block();
    u32 kept = 0;
    for (u32 i = 0; i < 32; ++i) kept |= (front[i].rivals & (kept | 1U << i)) == 0 ? 1U << i : 0;
    if (thread < 32 && own < count)
      finish(problem, splat<1>((kept >> thread & 1) != 0), problem.fetch(list, own), list, own);
    for (Index later = own + 32; kept != 0 && later < used; later += Config::threads) {
      if (!alive[later]) continue;
      const Candidate candidate = candidate_at(later);
      for (u32 i = 0; i < 32; ++i) {
        if ((kept >> i & 1) != 0 && front[i].suppresses(candidate)) alive[later] = false;
      }
    }
  }
}

// The samples of one bin along one side.
template <class Config, class Index>
struct BinSide {
  using Number = typename Config::Number;
  Number start, length, samples, skipped = 0;
  Index pixels;

  INGOT_DEVICE BinSide(Number low, Number high, Number scale, int bins, Index bin, Index side)
      : pixels(side) {
    constexpr Number kShift = Config::aligned ? 0.5 : 0;
    const Number first = low * scale - kShift, extent = high * scale - kShift - first;
    length = (Config::aligned ? extent : maximum(extent, Number{1})) / static_cast<Number>(bins);
    start = first + static_cast<Number>(bin) * length;
    samples = Config::samples > 0 ? Config::samples : ceil(length);
    // A bin may be far larger than the image. Its samples are then over half a pixel apart.
    if (Config::samples == 0) skipped = maximum(floor((-1 - start) * samples / length) - 2, Number{0});
  }

  // Calls body(pixel, weight) for the two pixels around each sample.
  template <class Body>
  INGOT_DEVICE void for_each_tap(Body body) const {
    const Index most = Config::samples > 0 ? Config::samples : 2 * pixels + 8;
    for (Index i = 0; i < most && skipped + static_cast<Number>(i) < samples && pixels > 0; ++i) {
      const Number at = start + (skipped + static_cast<Number>(i) + Number{0.5}) * length / samples;
      if (!(at >= -1 && at <= static_cast<Number>(pixels))) continue;
      const Number inside = minimum(maximum(at, Number{0}), static_cast<Number>(pixels - 1));
      const auto pixel = static_cast<Index>(inside);
      const Number rest = inside - static_cast<Number>(pixel);
      body(pixel, (1 - rest) / samples);
      body(smaller<Index>(pixel + 1, pixels - 1), rest / samples);
    }
  }
};

// A value for `map`. `bin` counts over all boxes.
template <class Config, class Problem, class Index>
INGOT_DEVICE auto roi_align(const Problem& problem, Index bin, Index channel) {
  using Number = typename Config::Number;
  const Index i = bin / (Config::rows * Config::columns);
  const auto box = Box<Number>::of(problem.box(i, 0));
  const auto image = static_cast<Index>(problem.image(i).lane[0]),
             level = static_cast<Index>(problem.level(i).lane[0]);
  const Number scale = problem.scale(level);
  const BinSide<Config, Index> rows(box.y1, box.y2, scale, Config::rows, bin / Config::columns % Config::rows,
                                    problem.height(level));
  const BinSide<Config, Index> columns(box.x1, box.x2, scale, Config::columns, bin % Config::columns,
                                       problem.width(level));
  auto sum = splat<Problem::lanes>(Number{0});
  rows.for_each_tap([&](Index y, Number weight_y) {
    columns.for_each_tap([&](Index x, Number weight_x) {
      add_scaled(sum, problem.feature(level, image, y, x, channel), weight_y * weight_x);
    });
  });
  return sum;
}

}  // namespace ingot
