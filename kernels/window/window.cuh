// Sliding windows over [image, row, column, channel], for pooling and the plain convolutions.
#pragma once

#include "common/reducers.cuh"
#include "map/map.cuh"

namespace ingot {

// The input under tap (y, x) of an output pixel's window. `inside` is false in the padding.
template <class Window, class Problem, class Index = typename Problem::Index>
struct Tap {
  Index image, row, column;
  bool inside;

  // A coordinate before the start wraps around, so one comparison guards both ends.
  INGOT_DEVICE Tap(const Problem& problem, Index pixel, Index y, Index x)
      : image(pixel / problem.out_width() / problem.out_height()),
        row(pixel / problem.out_width() % problem.out_height() * Window::stride_h + y * Window::dilation_h -
            Window::pad_h),
        column(pixel % problem.out_width() * Window::stride_w + x * Window::dilation_w - Window::pad_w),
        inside(row < problem.height() && column < problem.width()) {}
};

template <class Window, class Reducer, class Problem, class Index>
INGOT_DEVICE auto pool(const Problem& problem, Index pixel, Index channel) {
  auto result = splat<Problem::lanes>(Reducer::identity());
  for (int y = 0; y < Window::taps_h; ++y) {
    for (int x = 0; x < Window::taps_w; ++x) {
      const Tap<Window, Problem> tap(problem, pixel, y, x);
      if (!tap.inside) continue;
      const auto values = problem.input(tap.image, tap.row, tap.column, channel);
      INGOT_UNROLL
      for (int i = 0; i < Problem::lanes; ++i)
        result.lane[i] = Reducer::combine(result.lane[i], widen(values.lane[i]));
    }
  }
  return result;
}

// Element (pixel, k) of the matrix that makes a convolution a matmul; k counts taps, then the group's
// channels.
template <class Window, class Problem, class Index>
INGOT_DEVICE auto patch_element(const Problem& problem, Index group, Index pixel, Index k) {
  const Index position = k / Window::group_channels;
  const Tap<Window, Problem> tap(problem, pixel, position / Window::taps_w, position % Window::taps_w);
  const Index channel = group * Window::group_channels + k % Window::group_channels;
  using Values = decltype(problem.input(0, 0, 0, 0));
  return tap.inside ? problem.input(tap.image, tap.row, tap.column, channel) : Values{};
}

// For groups too narrow to fill a tile. The lanes are filters of one group, or each has a group of its own.
template <class Window, class Number, class Problem, class Index>
INGOT_DEVICE auto convolve(const Problem& problem, Index pixel, Index filter) {
  using Values = decltype(problem.input(0, 0, 0, 0));
  constexpr bool kOwnGroups = Window::group_channels == 1 && Window::group_filters == 1;
  constexpr int kChannels = kOwnGroups ? 1 : sizeof(Values) / sizeof(Values{}.lane[0]);
  auto sum = splat<Problem::lanes>(Number{0});
  for (Index k = 0; k < Window::taps_h * Window::taps_w * Window::group_channels; k += kChannels) {
    const Values values = patch_element<Window>(problem, filter / Window::group_filters, pixel, k);
    INGOT_UNROLL
    for (int channel = 0; channel < kChannels; ++channel) {
      const auto weights = problem.weights(k + channel, filter);
      INGOT_UNROLL
      for (int i = 0; i < Problem::lanes; ++i)
        sum.lane[i] += widen(values.lane[kOwnGroups ? i : channel]) * widen(weights.lane[i]);
    }
  }
  return sum;
}

}  // namespace ingot
