// A convolution in which every channel has a filter of its own. It gives tensor cores nothing to do, and
// loads bound a plain loop. So a thread makes several neighbouring pixels of a row, which share inputs and
// weights.
#pragma once

#include "common/epilogue.cuh"

namespace ingot {

template <class Config, class Problem>
INGOT_DEVICE void depthwise(const Problem& problem) {
  using Index = typename Problem::Index;
  using Window = typename Problem::Window;
  constexpr int kLanes = Problem::lanes;
  constexpr int kSpan =
      (Config::columns - 1) * Window::stride_w + (Window::taps_w - 1) * Window::dilation_w + 1;
  const Index i = static_cast<Index>(block_index()) * Config::threads + thread_index();
  const Index vectors = problem.channels() / kLanes,
              strips = blocks_of<Index>(problem.out_width(), Config::columns);
  // Threads of a block go down the image before they go along it, since neighbouring rows share the most.
  const Index channel = i % vectors * kLanes, row = i / vectors % problem.out_height();
  const Index strip = i / vectors / problem.out_height(), image = strip / strips,
              first = strip % strips * Config::columns;
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (image >= problem.images()) return;

  auto sums = splat<Config::columns>(splat<kLanes>(0.0F));
  for (int y = 0; y < Window::taps_h; ++y) {
    // A coordinate before the start wraps around, so one comparison guards both ends.
    const Index h = row * Window::stride_h + y * Window::dilation_h - Window::pad_h;
    if (h >= problem.height()) continue;
    const auto inputs = each_lane<kSpan>([&](int x) {
      const Index w = first * Window::stride_w + x - Window::pad_w;
      using Values = decltype(problem.input(0, 0, 0, 0));
      return w < problem.width() ? problem.input(image, h, w, channel) : Values{};
    });
    INGOT_UNROLL
    for (int x = 0; x < Window::taps_w; ++x) {
      const auto weights = widen_lanes(problem.weights(y * Window::taps_w + x, channel));
      INGOT_UNROLL
      for (int column = 0; column < Config::columns; ++column) {
        const auto values = widen_lanes(inputs.lane[column * Window::stride_w + x * Window::dilation_w]);
        INGOT_UNROLL
        for (int j = 0; j < kLanes; ++j) sums.lane[column].lane[j] += values.lane[j] * weights.lane[j];
      }
    }
  }
  INGOT_UNROLL
  for (int column = 0; column < Config::columns; ++column) {
    const Index w = first + column;
    if (w < problem.out_width())
      finish(problem, sums.lane[column], problem.fetch(image, row, w, channel), image, row, w, channel);
  }
}

}  // namespace ingot
