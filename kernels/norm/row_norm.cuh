// Layer, RMS and group norm and softmax, over each row of a [rows, length] view.
#pragma once

#include "common/epilogue.cuh"
#include "common/reducers.cuh"

namespace ingot {

// RmsFactor and Sum give the epilogue the row's statistic, and leave it to apply that. None only rounds rows.
enum class Norm { Standard, Rms, Softmax, LogSoftmax, RmsFactor, Sum, None };

// One thread's share of a row. Config::held vectors stay in registers; with 0, every pass reads memory again.
template <class Config, class Problem>
class RowShare {
 public:
  using Index = typename Problem::Index;
  using Number = typename Config::Number;

  INGOT_DEVICE RowShare(const Problem& problem, Index row) : problem_(problem), row_(row) {
    if constexpr (kHeld) {
      // The epilogue's operands too, so that their latency passes while the statistics are made.
      for_each_vector([&](int slot, Index at) {
        values_[slot] = problem.input(row, at);
        fetched_[slot] = problem.fetch(row, at);
      });
    }
  }

  // The whole row's reduction of `function(x)`.
  template <class Reducer, class Function>
  INGOT_DEVICE Number reduce(Function function) const {
    Number state = Reducer::identity();
    for_each_vector([&](int slot, Index at) {
      const auto values = read(slot, at);
      Number part = function(widen(values.lane[0]));
      INGOT_UNROLL
      for (int i = 1; i < Problem::lanes; ++i) part = Reducer::combine(part, function(widen(values.lane[i])));
      state = Reducer::combine(state, part);
    });
    return combine_threads<Reducer, Config::team>(state);
  }

  // Stores the epilogue of `function(x)`, if this row `is_wanted`.
  template <class Function>
  INGOT_DEVICE void write(Function function, bool is_wanted) const {
    const auto results_at = [&](int slot, Index at) {
      const auto values = read(slot, at);
      const auto fetched = kHeld ? fetched_[slot] : problem_.fetch(row_, at);
      return each_lane<Problem::lanes>(
          [&](int i) { return problem_.epilogue(function(widen(values.lane[i])), fetched, i); });
    };
    const Vec<float, 1> scale = scale_of(results_at, is_wanted);
    if (!is_wanted) return;
    for_each_vector([&](int slot, Index at) {
      const auto results = results_at(slot, at);
      if constexpr (requires { problem_.keep(row_, at, results); })
        problem_.keep(row_, at, widen_lanes(read(slot, at)));
      if constexpr (Config::stores_wide) problem_.write(row_, at, results);
      if constexpr (Config::narrows) {
        const auto fetched = problem_.narrow_fetch(row_, at);
        problem_.write_narrow(row_, at, each_lane<Problem::lanes>([&](int i) {
                                return problem_.narrow_epilogue(as_stored(results.lane[i]), fetched, i,
                                                                scale);
                              }));
      }
    });
  }

 private:
  static constexpr bool kHeld = Config::held > 0;
  static constexpr int kSlots = kHeld ? Config::held : 1, kStride = Config::team * Problem::lanes;

  template <class Function>
  INGOT_DEVICE void for_each_vector(Function function) const {
    Index at = thread_index() % Config::team * Problem::lanes;
    if constexpr (kHeld) {
      INGOT_UNROLL
      for (int slot = 0; slot < kSlots; ++slot, at += kStride) {
        if (at < problem_.length()) function(slot, at);
      }
    } else {
      for (; at < problem_.length(); at += kStride) function(0, at);
    }
  }

  static INGOT_DEVICE float as_stored(float result) { return widen(convert<typename Config::Wide>(result)); }

  template <class Results>
  INGOT_DEVICE Vec<float, 1> scale_of(const Results& results_at, bool is_wanted) const {
    if constexpr (requires { problem_.scale_for(0.0F); }) {
      float peak = 0;
      for_each_vector([&](int slot, Index at) {
        const auto results = results_at(slot, at);
        INGOT_UNROLL
        for (const float result : results.lane) peak = maximum(peak, fabs(result));
      });
      const Vec<float, 1> scale{
          problem_.scale_for(as_stored(combine_threads<Max<float>, Config::team>(peak)))};
      if (is_wanted && thread_index() % Config::team == 0) problem_.write_scale(row_, scale);
      return scale;
    }
    return {};
  }

  INGOT_DEVICE auto read(int slot, Index at) const {
    return kHeld ? values_[slot] : problem_.input(row_, at);
  }

  const Problem& problem_;
  Index row_;
  decltype(Problem{}.input(0, 0)) values_[kSlots] = {};
  decltype(Problem{}.fetch(0, 0)) fetched_[kSlots] = {};
};

template <class Config, class Problem>
INGOT_DEVICE void normalize(const Problem& problem) {
  using Index = typename Problem::Index;
  using Number = typename Config::Number;
  constexpr Index kRows = Config::threads / Config::team;
  const auto block = static_cast<Index>(block_index());
  const Index first = (problem.backwards() ? (problem.rows() - 1) / kRows - block : block) * kRows;
  const Index wanted = first + thread_index() / Config::team;
  // Spare threads repeat the last row, since every thread must join the reductions.
  const Index row = smaller(wanted, problem.rows() - 1);
  const Number share = 1 / static_cast<Number>(problem.length());
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (Config::counted && first >= problem.live()) return;
  const RowShare<Config, Problem> mine(problem, row);
  const auto write = [&](auto function) { mine.write(function, row == wanted); };

  if constexpr (Config::kind == Norm::None) {
    write([](Number x) { return x; });
  } else if constexpr (Config::kind == Norm::Standard) {
    // Measured from the row's first element, so that a large mean costs no digits.
    const Number origin = widen(problem.input(row, 0).lane[0]);
    const Number mean = mine.template reduce<Sum<Number>>([&](Number x) { return x - origin; }) * share;
    const auto centred = [&](Number x) { return x - origin - mean; };
    const Number squares =
        mine.template reduce<Sum<Number>>([&](Number x) { return centred(x) * centred(x); });
    const Number scale = rsqrt(squares * share + Config::epsilon);
    write([&](Number x) { return centred(x) * scale; });
  } else if constexpr (Config::kind == Norm::Rms || Config::kind == Norm::RmsFactor) {
    const Number squares = mine.template reduce<Sum<Number>>([](Number x) { return x * x; });
    const Number scale = rsqrt(squares * share + Config::epsilon);
    write([&](Number x) { return Config::kind == Norm::Rms ? x * scale : scale; });
  } else if constexpr (Config::kind == Norm::Sum) {
    const Number sum = mine.template reduce<Sum<Number>>([](Number x) { return x; });
    write([&](Number /*x*/) { return sum; });
  } else {
    const Number top = mine.template reduce<Max<Number>>([](Number x) { return x; });
    const auto weight = [&](Number x) -> Number {
      if constexpr (Config::quick) {
        return quick_exp(x - top);
      } else {
        return exp(x - top);
      }
    };
    const Number total = mine.template reduce<Sum<Number>>(weight);
    const Number factor = Config::kind == Norm::Softmax ? 1 / total : log(total);
    write([&](Number x) { return Config::kind == Norm::Softmax ? weight(x) * factor : x - top - factor; });
  }
}

}  // namespace ingot
