// Pooling, and convolution whose groups give tensor cores nothing to do, such as a depthwise one. Loads and
// conversions bound a plain loop. So a thread makes a strip of pixels, a few rows high, which share inputs
// and weights.
#pragma once

#include "common/epilogue.cuh"
#include "common/reducers.cuh"

namespace ingot {

template <class Config, class Problem>
struct Strip {
  using Index = typename Problem::Index;
  using Window = typename Problem::Window;
  using Values = decltype(Problem{}.input(0, 0, 0, 0));
  static constexpr int kLanes = Problem::lanes, kInputLanes = sizeof(Values) / sizeof(Values{}.lane[0]);
  // The inputs under Config::tap_rows of the window's rows.
  static constexpr int kSpanH =
      (Config::rows - 1) * Window::stride_h + (Config::tap_rows - 1) * Window::dilation_h + 1;
  static constexpr int kSpanW =
      (Config::columns - 1) * Window::stride_w + (Window::taps_w - 1) * Window::dilation_w + 1;

  // Threads of a block go down the image before they go along it, since neighbouring rows share the most.
  INGOT_DEVICE explicit Strip(const Problem& of) : problem(of) {
    const Index i = static_cast<Index>(block_index()) * Config::threads + thread_index();
    const Index vectors = of.channels() / kLanes, down = blocks_of<Index>(of.out_height(), Config::rows),
                across = blocks_of<Index>(of.out_width(), Config::columns);
    channel = i % vectors * kLanes, top = i / vectors % down * Config::rows;
    left = i / vectors / down % across * Config::columns, image = i / vectors / down / across;
  }

  // The row of taps that takes input row `y` of the span to a row of the strip, or -1.
  static INGOT_DEVICE constexpr int tap_row(int y, int row) {
    const int offset = y - row * Window::stride_h;
    return offset >= 0 && offset % Window::dilation_h == 0 && offset / Window::dilation_h < Config::tap_rows
               ? offset / Window::dilation_h
               : -1;
  }

  // The compiler would take a vector of halves apart to choose between it and the padding.
  static INGOT_DEVICE auto as_words(const Values& values) {
    if constexpr (sizeof(Values) < 4) {
      return values;
    } else {
      return __builtin_bit_cast(Words<Values>, values);
    }
  }

  INGOT_DEVICE auto load_row(int y, Index input_channel, const Values& padding) const {
    // A coordinate before the start wraps around, so one comparison guards both ends.
    const Index h = top * Window::stride_h + y - Window::pad_h,
                first = left * Window::stride_w - Window::pad_w;
    const auto input = [&](int x) {
      if constexpr (Config::has_even_columns) {
        // Offsets that cannot wrap become constants within the load instructions.
        const auto* pixel =
            problem.pixels() + problem.pixels_offset(image, h, left * Window::stride_w, input_channel);
        return load<kInputLanes>(pixel + (x - Window::pad_w) * static_cast<i64>(problem.column_stride()));
      } else {
        return problem.input(image, h, first + x, input_channel);
      }
    };
    return each_lane<kSpanW>([&](int x) {
      auto stored = as_words(padding);
      if (h < problem.height() && first + x < problem.width()) stored = as_words(input(x));
      return stored;
    });
  }

  // Calls `use(y, inputs)` for each row of the span, from the window's row `first` on, while the next one
  // loads.
  template <class Use>
  INGOT_DEVICE void for_each_row(int first, Index input_channel, const Values& padding, Use use) const {
    auto next = load_row(first * Window::dilation_h, input_channel, padding);
    INGOT_UNROLL
    for (int y = 0; y < kSpanH; ++y) {
      const auto stored = next;
      if (y + 1 < kSpanH) next = load_row(first * Window::dilation_h + y + 1, input_channel, padding);
      use(y,
          each_lane<kSpanW>([&](int x) { return widen_lanes(__builtin_bit_cast(Values, stored.lane[x])); }));
    }
  }

  template <class Results>
  INGOT_DEVICE void finish_all(const Results& results) const {
    INGOT_UNROLL
    for (int row = 0; row < Config::rows; ++row) {
      const Index h = top + row;
      if (row > 0 && h >= problem.out_height()) break;
      // Before any store, so that a bias loads once.
      const auto fetched = each_lane<Config::columns>([&](int column) {
        return problem.fetch(image, h, smaller<Index>(left + column, problem.out_width() - 1), channel);
      });
      INGOT_UNROLL
      for (int column = 0; column < Config::columns; ++column) {
        if (problem.out_width() % Config::columns == 0 || left + column < problem.out_width())
          finish(problem, results.lane[row].lane[column], fetched.lane[column], image, h, left + column,
                 channel);
      }
    }
  }

  const Problem& problem;
  Index image, top, left, channel;
};

// The weights are [taps, a group's channels, filters], and dense. A load brings Config::depth channels of
// each group that the lanes lie in.
template <class Config, class Problem>
INGOT_DEVICE void convolve_strips(const Problem& problem) {
  using Window = typename Problem::Window;
  constexpr int kLanes = Problem::lanes, kDepth = Config::depth;
  const Strip<Config, Problem> strip(problem);
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (strip.image >= problem.images()) return;

  auto sums = splat<Config::rows>(splat<Config::columns>(splat<kLanes>(0.0F)));
  constexpr int kParts = Window::group_channels / kDepth;
  INGOT_ROLLED
  for (int part = 0; part < Window::taps_h / Config::tap_rows * kParts; ++part) {
    const int first_row = part / kParts * Config::tap_rows, first_channel = part % kParts * kDepth;
    const i64 filters = problem.channels();
    const auto* first_weight =
        problem.weights() + strip.channel +
        (first_row * Window::taps_w * Window::group_channels + first_channel) * filters;
    Vec<float, kLanes> weights[Config::tap_rows][Window::taps_w * kDepth];
    const auto multiply = [&](int y, const auto& inputs) {
      INGOT_UNROLL
      for (int row = 0; row < Config::rows; ++row) {
        const int tap_row = strip.tap_row(y, row);
        if (tap_row < 0) continue;
        INGOT_UNROLL
        for (int k = 0; k < Window::taps_w * kDepth; ++k) {
          const int x = k / kDepth, depth = k % kDepth;
          auto& weight = weights[tap_row][k];
          if (row == 0)
            weight = widen_lanes(load<kLanes>(
                first_weight + ((tap_row * Window::taps_w + x) * Window::group_channels + depth) * filters));
          INGOT_UNROLL
          for (int column = 0; column < Config::columns; ++column) {
            const auto& values = inputs.lane[column * Window::stride_w + x * Window::dilation_w];
            INGOT_UNROLL
            for (int j = 0; j < kLanes; ++j)
              sums.lane[row].lane[column].lane[j] +=
                  values.lane[j / Window::group_filters * kDepth + depth] * weight.lane[j];
          }
        }
      }
    };
    strip.for_each_row(first_row,
                       strip.channel / Window::group_filters * Window::group_channels + first_channel, {},
                       multiply);
  }
  strip.finish_all(sums);
}

// Each row of inputs is reduced once, for all the windows that it lies in.
template <class Config, class Problem>
INGOT_DEVICE void pool_strips(const Problem& problem) {
  using Window = typename Problem::Window;
  using Reducer = typename Config::Reducer;
  constexpr int kLanes = Problem::lanes;
  const Strip<Config, Problem> strip(problem);
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (strip.image >= problem.images()) return;

  const auto combined = [](const auto& a, const auto& b) {
    return each_lane<kLanes>([&](int j) { return Reducer::combine(a.lane[j], b.lane[j]); });
  };
  auto results = splat<Config::rows>(splat<Config::columns>(splat<kLanes>(Reducer::identity())));
  const auto reduce = [&](int y, const auto& inputs) {
    INGOT_UNROLL
    for (int column = 0; column < Config::columns; ++column) {
      auto own = inputs.lane[column * Window::stride_w];
      INGOT_UNROLL
      for (int x = 1; x < Window::taps_w; ++x)
        own = combined(own, inputs.lane[column * Window::stride_w + x * Window::dilation_w]);
      INGOT_UNROLL
      for (int row = 0; row < Config::rows; ++row) {
        auto& result = results.lane[row].lane[column];
        if (strip.tap_row(y, row) >= 0) result = combined(result, own);
      }
    }
  };
  const auto padding = splat<kLanes>(convert<typename Config::Element>(Reducer::identity()));
  INGOT_ROLLED
  for (int first = 0; first < Window::taps_h; first += Config::tap_rows)
    strip.for_each_row(first, strip.channel, padding, reduce);
  strip.finish_all(results);
}

}  // namespace ingot
