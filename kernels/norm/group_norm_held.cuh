// Group norm of a channels-last [images, pixels, channels] view in one pass over memory. A cluster takes a
// slab of whole groups, and each of its blocks holds a chunk of the pixels in registers.
#pragma once

#include "common/epilogue.cuh"
#include "common/reducers.cuh"

namespace ingot {

struct NoCluster {
  static constexpr int size = 1;
  static INGOT_DEVICE void start(u32 /*groups*/) {}
  static INGOT_DEVICE Vec<float, 2> merge(u32 /*group*/, float count, float mean, float squares) {
    return {mean, squares / count};
  }
};

// Each thread has one vector of channels, in every `rows`-th pixel of the chunk.
template <class Config, class Problem>
class HeldSlab {
  using Index = typename Problem::Index;
  using Cluster = typename Config::Cluster;
  static constexpr int kLanes = Problem::lanes, kGroups = Config::groups, kWarps = Config::threads / 32;
  static constexpr int kWidth = kGroups * Config::group_width, kRows = Config::threads / (kWidth / kLanes);

 public:
  INGOT_DEVICE explicit HeldSlab(const Problem& problem)
      : problem_(problem),
        image_(block_index() / Cluster::size / Config::slabs),
        first_group_(block_index() / Cluster::size % Config::slabs * kGroups),
        row_(thread_index() / (kWidth / kLanes)),
        column_(thread_index() % (kWidth / kLanes) * kLanes) {
    const Index length = blocks_of<Index>(problem.pixels(), Cluster::size);
    begin_ = smaller<Index>(block_index() % Cluster::size * length, problem.pixels());
    end_ = smaller(begin_ + length, problem.pixels());
  }

  INGOT_DEVICE void run() {
    let_later_kernels_start();
    Cluster::start(kGroups);
    wait_for_earlier_kernels();
    for_each_pixel([&](int slot, Index pixel) { values_[slot] = problem_.input(image_, pixel, channel()); });
    const auto first_fetched = problem_.fetch(image_, 0, channel());
    // Means count from the group's first element, so that a large mean costs no digits.
    const auto origins =
        each_lane<kLanes>([&](int i) { return problem_.origin(image_, first_group_ + group_of(i)); });
    const auto distance = [&](int slot, int i) { return widen(values_[slot].lane[i]) - origins.lane[i]; };

    const auto count = static_cast<float>((end_ - begin_) * Config::group_width);
    const float share = 1 / maximum(count, 1.0F);
    sum_by_group(0, distance);
    const u32 lane = thread_index() % 32;
    const float mean = lane < kGroups ? total_of(0, lane) * share : 0;
    const auto means = each_lane<kLanes>([&](int i) { return shuffle_xor(mean, lane ^ group_of(i)); });
    sum_by_group(1, [&](int slot, int i) {
      const float centred = distance(slot, i) - means.lane[i];
      return centred * centred;
    });
    if (const u32 group = thread_index(); group < kGroups) {
      const Vec<float, 2> whole = Cluster::merge(group, count, mean, total_of(1, group));
      scalings()[group] = {whole.lane[0], rsqrt(whole.lane[1] + Config::epsilon)};
    }
    sync_block();

    const auto own = each_lane<kLanes>([&](int i) { return scalings()[group_of(i)]; });
    for_each_pixel([&](int slot, Index pixel) {
      const auto results = each_lane<kLanes>(
          [&](int i) { return (distance(slot, i) - own.lane[i].lane[0]) * own.lane[i].lane[1]; });
      finish(problem_, results,
             Config::fetches_once ? first_fetched : problem_.fetch(image_, pixel, channel()), image_, pixel,
             channel());
    });
  }

 private:
  INGOT_DEVICE u32 group_of(int lane) const {
    return (column_ + (Config::group_width % kLanes == 0 ? 0 : lane)) / Config::group_width;
  }
  INGOT_DEVICE Index channel() const { return first_group_ * Config::group_width + column_; }

  // After the cluster's own part of shared memory.
  static INGOT_DEVICE Vec<float, 2>* scalings() {
    return reinterpret_cast<Vec<float, 2>*>(shared_memory() + 16 * (1 + Cluster::size * kGroups));
  }
  static INGOT_DEVICE float* warp_sums(int pass, u32 group) {
    return reinterpret_cast<float*>(scalings() + kGroups) + (pass * kGroups + group) * kWarps;
  }

  template <class Function>
  INGOT_DEVICE void for_each_pixel(Function function) const {
    INGOT_UNROLL
    for (int slot = 0; slot < Config::held; ++slot) {
      const Index pixel = begin_ + row_ + slot * kRows;
      if (row_ < kRows && pixel < end_) function(slot, pixel);
    }
  }

  // The whole block calls it, and may then call total_of.
  template <class Term>
  INGOT_DEVICE void sum_by_group(int pass, Term term) const {
    Vec<float, kLanes> sums = {};
    for_each_pixel([&](int slot, Index /*pixel*/) {
      INGOT_UNROLL
      for (int i = 0; i < kLanes; ++i) sums.lane[i] += term(slot, i);
    });
    INGOT_UNROLL
    for (u32 group = 0; group < kGroups; ++group) {
      float sum = 0;
      INGOT_UNROLL
      for (int i = 0; i < kLanes; ++i) sum += group_of(i) == group ? sums.lane[i] : 0;
      sum = combine_threads<Sum<float>, 32>(sum);
      if (thread_index() % 32 == 0) warp_sums(pass, group)[thread_index() / 32] = sum;
    }
    sync_block();
  }

  static INGOT_DEVICE float total_of(int pass, u32 group) {
    float total = 0;
    INGOT_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) total += warp_sums(pass, group)[warp];
    return total;
  }

  const Problem& problem_;
  Index image_, begin_ = 0, end_ = 0;
  u32 first_group_, row_, column_;
  decltype(Problem{}.input(0, 0, 0)) values_[Config::held] = {};
};

template <class Config, class Problem>
INGOT_DEVICE void held_group_norm(const Problem& problem) {
  HeldSlab<Config, Problem>(problem).run();
}

}  // namespace ingot
