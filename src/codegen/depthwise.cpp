// Depthwise convolution: kernels/depthwise.cuh.
#include <algorithm>

#include "codegen/map.h"

namespace ingot::codegen {
namespace {

constexpr int kStripThreads = 128;
constexpr int64_t kWidestSpan = 48;  // inputs of one row that a thread holds

// What one thread makes.
struct Strip {
  int lanes, columns;
};

struct Depthwise {
  View input, weights;  // the weights are [taps, channels]
  Finish finish;
  ir::Window window;
  std::array<int64_t, 2> taps;

  int64_t span(const Strip& strip) const {
    return (strip.columns - 1) * window.stride[1] + (taps[1] - 1) * window.dilation[1] + 1;
  }

  Size threads(const Strip& strip) const {
    const Shape shape = finish.result.layout.shape();
    return shape[0] * shape[1] * ceil_div(shape[2], strip.columns) * floor_div(shape[3], strip.lanes);
  }

  // Instructions over the rate at which they issue, plus the latency of one thread's rows.
  double estimate(const Strip& strip, const SymbolValues& sample) const {
    const auto loads = static_cast<double>(std::min(span(strip), taps[1] * strip.columns) + taps[1]);
    const double each =
        static_cast<double>(taps[0]) *
            (loads * (8 + strip.lanes) + static_cast<double>(taps[1]) * strip.columns * strip.lanes) +
        60;
    const auto count = static_cast<double>(threads(strip).evaluate(sample));
    return (count * each / (kMultiprocessors * 128) + 4 * each) / kClockHertz;
  }

  Rendered render(const Strip& strip) const {
    const Shape shape = finish.result.layout.shape();
    Writer writer;
    writer.constant("columns", strip.columns);
    writer.member(formatted("static constexpr int lanes = {};", strip.lanes));
    render_window(writer, window, taps, input.layout.shape(), shape);
    writer.size_function("images", shape[0]);
    writer.size_function("channels", shape[3]);
    writer.load_function("input", input, {"n", "h", "w", "c"}, strip.lanes);
    writer.load_function("weights", weights, {"tap", "c"}, strip.lanes);
    render_finish(writer, finish, {"n", "h", "w", "c"}, strip.lanes);
    return writer.finish({formatted("depthwise_{}x{}", strip.columns, strip.lanes), "depthwise.cuh",
                          "depthwise", ceil_div(threads(strip), kStripThreads), kStripThreads});
  }
};

}  // namespace

Variants lower_depthwise(const Site& site) {
  const auto& convolution = *site.node->as<ir::op::Convolution>();
  const Shape filter = site.inputs[1].layout.shape(), &shape = site.node->shape;
  if (convolution.groups == 1 || filter[0] != convolution.groups || filter[3] != 1 ||
      !has_tiled_kernels(site.inputs[0].dtype))
    return {};
  Depthwise problem{site.inputs[0],
                    site.inputs[1].regrouped({{1, 2, 3}, {0}}),
                    site.finish,
                    convolution.window,
                    {filter[1].constant(), filter[2].constant()}};
  if (problem.span({1, 1}) > kWidestSpan) return {};
  const int widest = widest_lanes({site.finish.result}, shape[3]);
  if (!is_vector(problem.weights.layout, 1, widest))
    problem.weights = site.copy(problem.weights, dense(problem.weights.layout.shape()));

  constexpr int64_t kFewElements = 1 << 19;
  Variants variants = split_range(product(shape), {.wanted = {kFewElements}, .example = site.example}, shape);
  for (Variant& variant : variants) {
    for (int lanes = widest; lanes >= std::max(widest / 4, 1); lanes /= 2) {
      for (int columns = 1; columns <= 8 && columns * lanes <= 32; columns *= 2) {
        const Strip strip{lanes, columns};
        const bool fits =
            problem.span(strip) <= kWidestSpan && (problem.span(strip) * lanes <= 128 || lanes <= 2);
        if (!fits) continue;
        variant.candidates.push_back({formatted("depthwise_{}x{}", columns, lanes),
                                      problem.estimate(strip, variant.sample),
                                      [problem, strip] { return problem.render(strip); }});
      }
    }
    std::vector<int64_t> sizes;
    for (const Size& size : shape) sizes.push_back(size.evaluate(variant.sample));
    variant.problem =
        formatted("depthwise {} {} taps {}x{} stride {}x{} dilation {} epilogue {}", site.inputs[0].dtype,
                  sizes, problem.taps[0], problem.taps[1], problem.window.stride[0], problem.window.stride[1],
                  problem.window.dilation[1], site.finish.expr.steps.size());
    sort_candidates(variant);
  }
  return variants;
}

}  // namespace ingot::codegen
