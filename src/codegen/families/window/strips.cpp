// Pooling, and convolution in groups of a few channels: kernels/window/strips.cuh.
#include <algorithm>
#include <numeric>
#include <set>

#include "codegen/families/window/window.h"
#include "codegen/steps/ranges.h"

namespace ingot::codegen {
namespace {

constexpr int kStripThreads = 128;
constexpr int64_t kWidestSpan = 48;  // inputs along one side of a strip
constexpr int64_t kFewElements = 1 << 19;
// With more a thread's code would outgrow the instruction cache, or leave room for too few warps.
constexpr int64_t kMostUnrolled = 3300, kMostStripRegisters = 176;
constexpr int64_t kRegistersOfThree = 136;  // up to which three blocks share a multiprocessor

// What a window computes. Pooling counts as groups of one channel.
struct Sliding {
  ir::Window window;
  std::array<int64_t, 2> taps;
  std::optional<View> weights;  // [taps, channels, all filters], dense
  ir::Reduction kind = ir::Reduction::Sum;
  int64_t channels = 1, filters = 1;  // of a group

  // The inputs along a side that so many results read through so many taps.
  int64_t span(int side, int64_t results, int64_t held_taps) const {
    return (results - 1) * window.stride[side] + (held_taps - 1) * window.dilation[side] + 1;
  }
};

// What one thread makes.
struct Strip {
  int lanes, rows, columns;
  int tap_rows;  // that it unrolls: all, or one
  int depth;     // channels of each group in one load
};

class Strips : public Problem {
 public:
  Strips(const NodeContext& context, const View& input, const Sliding& sliding, Footprint touched)
      : Problem({"window/strips.cuh", sliding.weights ? "convolve_strips" : "pool_strips", true},
                !sliding.weights        ? "pool"
                : sliding.channels == 1 ? "depthwise"
                                        : "small_groups",
                touched.finish(context.epilogue)),
        machine_(context.machine),
        input_(input),
        epilogue_(context.epilogue),
        shape_(context.node->shape),
        sliding_(sliding) {}

  Variants split(const Cuts& cuts) const override {
    Variants variants = split_range(product(shape_), cuts.wanting({kFewElements}), shape_);
    const ir::Window& window = sliding_.window;
    for (Variant& variant : variants) {
      const auto sizes = transformed(shape_, [&](const Size& size) { return size.evaluate(variant.sample); });
      variant.problem = shared_from_this();
      variant.candidates = candidates_at(sizes);
      variant.key = formatted("{} {} {} {} groups {}x{} taps {}x{} stride {}x{} dilation {}x{} epilogue {}",
                              name, sliding_.kind, input_.dtype, sizes, sliding_.channels, sliding_.filters,
                              sliding_.taps[0], sliding_.taps[1], window.stride[0], window.stride[1],
                              window.dilation[0], window.dilation[1], epilogue_.expr.instructions.size());
      variant.sort_candidates();
    }
    return variants;
  }

  Resources resources(const Candidate& candidate) const override {
    const Strip& strip = candidate.as<Strip>();
    // The compiler spends all the registers that it may on early loads, and spills if a strip leaves it none.
    const int resident = machine_.has_mfma() ? 1 : turn_of(strip).registers > kRegistersOfThree ? 2 : 3;
    return {.blocks = ceil_div(threads(strip, shape_), kStripThreads),
            .threads = kStripThreads,
            .resident = resident};
  }

  Rendered render(const Candidate& candidate, const Hints& hints) const override {
    const Strip& strip = candidate.as<Strip>();
    const Names at{"n", "h", "w", "c"};
    const Axis& columns = input_.layout.axes[2];
    const bool has_even_columns = input_.buffer != View::kNoBuffer && columns.size() == 1 &&
                                  is_vector(input_.layout, 3, input_lanes(strip)) &&
                                  has_ascending_strides(input_);
    Writer writer(*this, candidate, hints);
    writer.constant("rows", strip.rows);
    writer.constant("columns", strip.columns);
    writer.constant("tap_rows", strip.tap_rows);
    writer.flag("has_even_columns", has_even_columns);
    writer.lanes(strip.lanes);
    render_window(writer, sliding_.window, sliding_.taps, input_.layout.shape(), shape_,
                  formatted("group_channels = {}, group_filters = {}", sliding_.channels, sliding_.filters));
    writer.size_function("images", shape_[0]);
    writer.size_function("channels", shape_[3]);
    writer.load_function("input", input_, at, input_lanes(strip));
    if (has_even_columns) {
      writer.address_functions("pixels", input_, at);
      writer.size_function("column_stride", columns[0].stride);
    }
    if (sliding_.weights) {
      writer.constant("depth", strip.depth);
      writer.address_functions("weights", *sliding_.weights, {"tap", "filter"});
    } else {
      writer.alias("Element", stored_type(input_.dtype));
      writer.alias("Reducer", sliding_.kind == ir::Reduction::Max ? "Max<float>" : "Sum<float>");
    }
    render_epilogue(writer, epilogue_, at, strip.lanes);
    return writer.finish();
  }

 private:
  static Size threads(const Strip& strip, const Shape& shape) {
    return shape[0] * ceil_div(shape[1], strip.rows) * ceil_div(shape[2], strip.columns) *
           floor_div(shape[3], strip.lanes);
  }
  int input_lanes(const Strip& strip) const {
    return static_cast<int>(blocks_of(strip.lanes, sliding_.filters)) * strip.depth;
  }

  // A thread's work in one turn of its loop over the rows of taps and the channels that it does not unroll.
  struct Turn {
    int64_t inputs, weights;  // loads
    int64_t arithmetic, registers;
  };

  Turn turn_of(const Strip& strip) const {
    const int64_t taps = sliding_.taps[1], results = int64_t{strip.rows} * strip.columns * strip.lanes;
    const int64_t across = std::min(sliding_.span(1, strip.columns, taps), taps * strip.columns);
    const int64_t down =
        std::min(sliding_.span(0, strip.rows, strip.tap_rows), int64_t{strip.tap_rows} * strip.rows);
    // One row is in use as floats while the next loads.
    const int64_t words = blocks_of(int64_t{input_lanes(strip)} * size_of(input_.dtype), 4);
    const int64_t registers = 16 + results + across * words + std::min(across, taps + 2) * input_lanes(strip);
    if (!sliding_.weights)
      return {down * across, 0, down * strip.columns * strip.lanes * (taps - 1) + results * strip.tap_rows,
              registers};
    const int64_t held_rows =
        std::min<int64_t>(strip.tap_rows, (strip.rows - 1) * sliding_.window.stride[0] + 1);
    const int64_t weights = strip.tap_rows * taps * strip.depth;
    return {down * across, weights, weights * results,
            registers + (strip.rows > 1 ? held_rows * taps : 1) * strip.depth * strip.lanes};
  }

  // In clocks, the slower of issuing instructions and of L1 serving the loads, plus the latency of one
  // thread.
  double estimate(const Strip& strip, const std::vector<int64_t>& sizes) const {
    constexpr double kSetUp = 60, kEachLoad = 3, kEachStore = 6, kIssueRate = 128, kL1Bytes = 64,
                     kOverlap = 0.3;
    constexpr double kEachInstruction = 2.5, kEachTurn = 300;
    const Turn turn = turn_of(strip);
    const int64_t turns = sliding_.taps[0] / strip.tap_rows * (sliding_.channels / strip.depth),
                  stores = int64_t{strip.rows} * strip.columns;
    const int64_t loaded = turn.inputs * input_lanes(strip) + turn.weights * strip.lanes;
    const auto each =
        static_cast<double>(turns * (turn.arithmetic + turn.weights + (is_half(input_.dtype) ? loaded : 0)) +
                            stores * strip.lanes * std::ssize(epilogue_.expr.instructions)) +
        kEachLoad * static_cast<double>(turns * turn.inputs) + kEachStore * static_cast<double>(stores) +
        kSetUp;
    const double count = static_cast<double>(threads(strip, {sizes.begin(), sizes.end()}).constant()) /
                         machine_.multiprocessors();
    const double issuing = count * each / kIssueRate;
    const double loading =
        count * static_cast<double>((turns * loaded + stores * strip.lanes) * size_of(input_.dtype)) /
        kL1Bytes;
    return machine_.seconds_of(std::max(issuing, loading) + kOverlap * std::min(issuing, loading) +
                               kEachInstruction * each + kEachTurn * static_cast<double>(turns));
  }

  // Lengths that cut a side into equal strips of about each power of two.
  static std::set<int> lengths_for(int64_t side, int longest) {
    std::set<int> lengths{1};
    for (int most = 2; most <= longest && side > 1; most *= 2)
      lengths.insert(static_cast<int>(blocks_of(side, blocks_of(side, most))));
    return lengths;
  }

  std::vector<Candidate> candidates_at(const std::vector<int64_t>& sizes) const {
    std::vector<Candidate> candidates;
    const int widest = widest_lanes({epilogue_.result}, shape_[3]), most_lanes = 16 / size_of(input_.dtype);
    const int64_t channels = sliding_.channels, filters = sliding_.filters;
    const bool rows_overlap =
        sliding_.window.dilation[0] == 1 && sliding_.taps[0] > sliding_.window.stride[0];
    for (int lanes = widest; lanes >= 1 && (4 * lanes >= widest || candidates.empty()); lanes /= 2) {
      // The lanes lie in one group, or else cover whole groups whose channels make one vector.
      const int depth = static_cast<int>(std::gcd(channels, most_lanes));
      if (filters % lanes != 0 &&
          (lanes % filters != 0 || depth != channels || lanes / filters * depth > most_lanes))
        continue;
      for (const int rows : lengths_for(sizes[1], rows_overlap ? 8 : 1)) {
        for (const int columns : lengths_for(sizes[2], sizes[1] == 1 ? 16 : 8)) {
          Strip strip{lanes, rows, columns, static_cast<int>(sliding_.taps[0]), depth};
          const auto fits = [&] {
            return turn_of(strip).arithmetic <= kMostUnrolled &&
                   turn_of(strip).registers <= kMostStripRegisters &&
                   std::max(sliding_.span(0, rows, strip.tap_rows),
                            sliding_.span(1, columns, sliding_.taps[1])) <= kWidestSpan;
          };
          if (rows == 1 && (!fits() || sliding_.window.dilation[0] > 1)) strip.tap_rows = 1;
          while (rows == 1 && lanes <= filters && strip.depth > 1 && !fits()) strip.depth /= 2;
          if (fits())
            candidates.push_back(
                {formatted("{}x{}x{}", rows, columns, lanes), estimate(strip, sizes), strip});
        }
      }
    }
    return candidates;
  }

  Machine machine_;
  View input_;
  Epilogue epilogue_;
  Shape shape_;  // of the result
  Sliding sliding_;
};

bool suits_strips(const NodeContext& context, const Sliding& sliding) {
  return has_tiled_kernels(context.inputs[0].dtype) && sliding.taps[0] > 0 && sliding.taps[1] > 0 &&
         sliding.span(1, 1, sliding.taps[1]) <= kWidestSpan;
}

// Each input is read several times, so it pays to put a large one's channels side by side.
View channels_last(const NodeContext& context) {
  const View& input = context.inputs[0];
  const Shape shape = input.layout.shape();
  const bool pays =
      product(shape).max() > kFewElements && divisible(shape[3], 2) && !is_vector(input.layout, 3, 2);
  return pays ? context.copy(input, dense(shape)) : input;
}

struct PooledStrips : Strips, Pooling {
  PooledStrips(const NodeContext& context, const Pooling& pooling, const Sliding& sliding, Footprint touched)
      : Strips(context, pooling.input, sliding, std::move(touched)), Pooling(pooling) {}
};

}  // namespace

Variants lower_small_groups(const ir::op::Convolution& op, const NodeContext& context) {
  constexpr int64_t kWorthATile = 8;  // channels and filters
  const Shape filter = context.inputs[1].layout.shape();
  if (op.groups == 1) return {};
  Sliding sliding{.window = op.window,
                  .taps = {filter[1].constant(), filter[2].constant()},
                  .channels = filter[3].constant(),
                  .filters = filter[0].constant() / op.groups};
  const int64_t fewest = std::min(sliding.channels, sliding.filters);
  if (fewest == 0 || fewest >= kWorthATile || !suits_strips(context, sliding)) return {};
  const View weights = context.inputs[1].regrouped({{1, 2, 3}, {0}});
  const Layout wanted = dense(weights.layout.shape());
  sliding.weights = weights.layout.axes == wanted.axes && weights.layout.offset == 0
                        ? weights
                        : context.copy(weights, wanted);
  const View input = channels_last(context);
  return only<Strips>(context, input, sliding,
                      convolution_footprint(*context.node, input, *sliding.weights, Rate::Fp32));
}

Variants lower_overlapping_pool(const ir::op::Pool& op, const NodeContext& context) {
  const Sliding sliding{.window = op.window, .taps = op.size, .kind = op.kind};
  const Size elements = product(context.node->shape);
  // A small one is better off in a grouped launch.
  if (elements.max() <= kFewElements ||
      (op.size[0] <= op.window.stride[0] && op.size[1] <= op.window.stride[1]) ||
      !suits_strips(context, sliding))
    return {};
  const View input = channels_last(context);
  return only<PooledStrips>(context, Pooling{op, input, context.epilogue}, sliding,
                            Footprint().read(input, elements * op.size[0] * op.size[1]));
}

}  // namespace ingot::codegen
