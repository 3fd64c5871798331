// Depthwise convolution: kernels/window/depthwise.cuh.
#include <algorithm>

#include "codegen/families/window/window.h"
#include "codegen/steps/ranges.h"

namespace ingot::codegen {
namespace {

constexpr int kStripThreads = 128;
constexpr int64_t kWidestSpan = 48;  // inputs of one row that a thread holds

// What one thread makes.
struct Strip {
  int lanes, columns;
};

// The inputs of one row that a strip reads.
int64_t span_of(const ir::Window& window, int64_t taps, int columns) {
  return (columns - 1) * window.stride[1] + (taps - 1) * window.dilation[1] + 1;
}

class Depthwise : public Problem {
 public:
  // The weights are [taps, channels].
  Depthwise(const NodeContext& context, const ir::Window& window, std::array<int64_t, 2> taps,
            const View& weights)
      : Problem({"window/depthwise.cuh", "depthwise", true}, "depthwise",
                convolution_footprint(*context.node, context.inputs[0], weights, Rate::Fp32)
                    .finish(context.epilogue)),
        machine_(context.machine),
        input_(context.inputs[0]),
        weights_(weights),
        epilogue_(context.epilogue),
        shape_(context.node->shape),
        window_(window),
        taps_(taps) {}

  Variants split(const Cuts& cuts) const override {
    constexpr int64_t kFewElements = 1 << 19;
    Variants variants = split_range(product(shape_), cuts.wanting({kFewElements}), shape_);
    for (Variant& variant : variants) {
      variant.problem = shared_from_this();
      variant.candidates = candidates_at(variant.sample);
      std::vector<int64_t> sizes;
      for (const Size& size : shape_) sizes.push_back(size.evaluate(variant.sample));
      variant.key = formatted("depthwise {} {} taps {}x{} stride {}x{} dilation {} epilogue {}", input_.dtype,
                              sizes, taps_[0], taps_[1], window_.stride[0], window_.stride[1],
                              window_.dilation[1], epilogue_.expr.instructions.size());
      variant.sort_candidates();
    }
    return variants;
  }

  Resources resources(const Candidate& candidate) const override {
    return {ceil_div(threads(candidate.as<Strip>()), kStripThreads), kStripThreads};
  }

  Rendered render(const Candidate& candidate, const Hints& hints) const override {
    const auto [lanes, columns] = candidate.as<Strip>();
    Writer writer(*this, candidate, hints);
    writer.constant("columns", columns);
    writer.lanes(lanes);
    render_window(writer, window_, taps_, input_.layout.shape(), shape_);
    writer.size_function("images", shape_[0]);
    writer.size_function("channels", shape_[3]);
    writer.load_function("input", input_, {"n", "h", "w", "c"}, lanes);
    writer.load_function("weights", weights_, {"tap", "c"}, lanes);
    render_epilogue(writer, epilogue_, {"n", "h", "w", "c"}, lanes);
    return writer.finish();
  }

 private:
  Size threads(const Strip& strip) const {
    return shape_[0] * shape_[1] * ceil_div(shape_[2], strip.columns) * floor_div(shape_[3], strip.lanes);
  }

  // Instructions over the rate at which they issue, plus the latency of one thread's rows.
  double estimate(const Strip& strip, const SymbolValues& sample) const {
    constexpr double kEachLoad = 8, kSetUp = 60, kIssueRate = 128, kLatency = 4;
    const auto loads = static_cast<double>(
        std::min(span_of(window_, taps_[1], strip.columns), taps_[1] * strip.columns) + taps_[1]);
    const double each =
        static_cast<double>(taps_[0]) * (loads * (kEachLoad + strip.lanes) +
                                         static_cast<double>(taps_[1]) * strip.columns * strip.lanes) +
        kSetUp;
    const auto count = static_cast<double>(threads(strip).evaluate(sample));
    return machine_.seconds_of(count * each / (machine_.multiprocessors() * kIssueRate) + kLatency * each);
  }

  std::vector<Candidate> candidates_at(const SymbolValues& sample) const {
    std::vector<Candidate> candidates;
    const int widest = widest_lanes({epilogue_.result}, shape_[3]);
    for (int lanes = widest; lanes >= std::max(widest / 4, 1); lanes /= 2) {
      for (int columns = 1; columns <= 8 && columns * lanes <= 32; columns *= 2) {
        const Strip strip{lanes, columns};
        const int64_t span = span_of(window_, taps_[1], columns);
        if (span <= kWidestSpan && (span * lanes <= 128 || lanes <= 2))
          candidates.push_back({formatted("{}x{}", columns, lanes), estimate(strip, sample), strip});
      }
    }
    return candidates;
  }

  Machine machine_;
  View input_, weights_;
  Epilogue epilogue_;
  Shape shape_;  // of the result
  ir::Window window_;
  std::array<int64_t, 2> taps_;
};

}  // namespace

Variants lower_depthwise(const ir::op::Convolution& op, const NodeContext& context) {
  const Shape filter = context.inputs[1].layout.shape();
  const std::array taps{filter[1].constant(), filter[2].constant()};
  if (op.groups == 1 || filter[0] != op.groups || filter[3] != 1 ||
      !has_tiled_kernels(context.inputs[0].dtype) || span_of(op.window, taps[1], 1) > kWidestSpan)
    return {};
  const View weights = context.inputs[1].regrouped({{1, 2, 3}, {0}});
  const bool suits = is_vector(weights.layout, 1, widest_lanes({context.epilogue.result}, filter[0]));
  return only<Depthwise>(context, op.window, taps,
                         suits ? weights : context.copy(weights, dense(weights.layout.shape())));
}

}  // namespace ingot::codegen
