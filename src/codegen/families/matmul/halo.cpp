#include "codegen/families/matmul/halo.h"

#include <algorithm>

#include "codegen/families/matmul/halo_tiles.h"
#include "codegen/families/matmul/product.h"
#include "codegen/render/epilogue.h"
#include "codegen/render/tma.h"
#include "codegen/steps/ranges.h"
#include "ir/rules.h"

namespace ingot::codegen {
namespace {

// An image is a volume of one plane.
struct HaloOperands {
  View input;         // [n, d, h, w, c]
  View weights;       // [filters, taps, channels]
  Epilogue epilogue;  // [n * d, h, w, filters]
  Patches patches;
  std::optional<Epilogue> pooled;  // takes the result's place

  const Epilogue& last() const { return pooled ? *pooled : epilogue; }
  Size pixels() const { return patches.output[0] * patches.output[1] * patches.output[2]; }
};

Footprint halo_footprint(const Machine& machine, const HaloOperands& operands) {
  const Shape weights = operands.weights.layout.shape();
  Footprint touched;
  touched.read(operands.input, operands.pixels() * weights[1] * weights[2]).read(operands.weights);
  if (operands.pooled) {
    touched.read(operands.epilogue.operands).evaluate(operands.epilogue.expr);
    touched.integers += operands.epilogue.overflow_fault != 0 ? 2 : 0;
  }
  return touched.finish(operands.last()).multiply(machine.tiled_rate(operands.input.dtype), [&] {
    return 2 * operands.pixels() * product(weights);
  });
}

class HaloConvolution : public Problem {
 public:
  HaloConvolution(const HaloShape& shape, HaloOperands operands)
      : Problem({shape.machine.target->has_wgmma ? "matmul/halo_sm90.cuh" : "matmul/halo_sm80.cuh",
                 "halo_convolution", true},
                "halo_convolution", halo_footprint(shape.machine, operands)),
        shape_(shape),
        operands_(std::move(operands)) {}

  Variants split(const Cuts& cuts) const override {
    const Shape output = operands_.last().result.layout.shape();
    Variants variants = split_range(operands_.pixels(), cuts.wanting({1 << 14, 1 << 16, 1 << 18}), output);
    for (Variant& variant : variants) {
      HaloShape shape = shape_;
      shape.images = output[0].evaluate(variant.sample), shape.height = output[1].evaluate(variant.sample);
      shape.width = output[2].evaluate(variant.sample);
      variant.problem = shared_from_this();
      variant.key = formatted("{} {}", to_string(shape), operands_.input.dtype);
      variant.candidates = halo_candidates(shape);
      variant.sort_candidates();
    }
    return variants;
  }

  Resources resources(const Candidate& candidate) const override {
    const auto& tiles = candidate.as<HaloTiles>();
    const Shape output = operands_.last().result.layout.shape();
    const Size count = output[0] * ceil_div(output[1], tiles.height) * ceil_div(output[2], tiles.width);
    const int64_t slabs = blocks_of(shape_.filters, tiles.slab);
    const int64_t most =
        std::max<int64_t>(int64_t{shape_.machine.multiprocessors()} * tiles.resident / slabs, 1);
    return {min(count, most) * slabs, tiles.warps * 32, tiles.shared_bytes, 1, tiles.resident};
  }

  Rendered render(const Candidate& candidate, const Hints& hints) const override {
    const auto& tiles = candidate.as<HaloTiles>();
    const auto& [input, weights, epilogue, patches, pooled] = operands_;
    const Names coordinates{"n", "h", "w", "c"};
    const int lanes = pooled ? 8
                             : widest_lanes({epilogue.result}, shape_.filters,
                                            tiles.slab % 64 == 0 ? 16 : std::min(tiles.slab / 4, 8));
    Writer writer(*this, candidate, hints);
    writer.alias("Element", stored_type(input.dtype));
    writer.constant("tile_h", shape_.unpooled(0, tiles.height));
    writer.constant("tile_w", shape_.unpooled(1, tiles.width));
    writer.constant("row_blocks", tiles.row_blocks), writer.constant("slab", tiles.slab);
    writer.constant("slice", tiles.slice), writer.constant("slices", shape_.channels / tiles.slice);
    writer.constant("stages", tiles.stages), writer.constant("pitch", tiles.pitch);
    writer.flag("gathers", shape_.gathers());
    writer.section("Pool", [&] { configure_pool(writer, tiles); });
    writer.flag("weights_are_settled", weights.is_settled() && !epilogue.result.is_weight);
    writer.lanes(lanes);
    patches.render(writer, input, formatted("group_channels = {}", input.layout.size(4)));
    writer.size_function("images", patches.output[0]);
    writer.size_function("final_height", operands_.last().result.layout.size(1));
    writer.size_function("final_width", operands_.last().result.layout.size(2));
    writer.size_function("filters", shape_.filters);
    writer.size_function("slabs", blocks_of(shape_.filters, tiles.slab));
    writer.direction_function();
    writer.address_functions("input", input, {"n", "d", "h", "w", "c"});
    const Axis& rows = input.layout.axes[2];
    if (shape_.gathers()) writer.size_function("row_stride", rows.empty() ? 0 : rows[0].stride);
    writer.address_functions("weights", weights, {"filter", "tap", "c"});
    render_expression(writer, epilogue, coordinates, lanes);
    if (pooled) render_expression(writer, *pooled, coordinates, lanes, nullptr, "pooled_");
    if (pooled && epilogue.overflow_fault != 0)
      writer.overflow_function(epilogue.overflow_fault, "report_unpooled_overflow");
    writer.write_function(operands_.last().result, coordinates, lanes, operands_.last().overflow_fault);
    return writer.finish();
  }

  bool can_reverse() const override {
    return outgrows_l2(max(product(operands_.input.layout.shape()), product(operands_.patches.output)));
  }

  // Larger windows would make tiles overlap by too much.
  std::shared_ptr<const Problem> followed_by(const Pooling& pooling) const {
    const ir::Window& window = pooling.op.window;
    const std::array<int64_t, 2>& size = pooling.op.size;
    const auto suits = [&](int i) { return size[i] >= window.stride[i] && size[i] <= window.stride[i] + 1; };
    if (pooling.op.kind != ir::Reduction::Max || !suits(0) || !suits(1) ||
        window.stride[0] * window.stride[1] < 4 || window.dilation != ir::Window{}.dilation ||
        operands_.pooled || pooling.epilogue.live || pooling.input != operands_.epilogue.result ||
        !is_half(pooling.input.dtype) || operands_.patches.output[1].min() == 0 ||
        operands_.patches.output[2].min() == 0 ||
        widest_lanes({pooling.epilogue.result}, shape_.filters) != 8)
      return nullptr;
    HaloShape shape = shape_;
    HaloOperands operands = operands_;
    shape.pool = pooling.op, shape.result_bytes = size_of(pooling.epilogue.result.dtype);
    operands.pooled = pooling.epilogue;
    return halo_candidates(shape).empty() ? nullptr
                                          : std::make_shared<HaloConvolution>(shape, std::move(operands));
  }

 private:
  void configure_pool(Writer& writer, const HaloTiles& tiles) const {
    const ir::op::Pool pool = shape_.pool.value_or(ir::op::Pool{});
    writer.flag("exists", shape_.pool.has_value());
    for (const int i : {0, 1}) {
      writer.constant(formatted("taps_{}", "hw"[i]), pool.size[i]);
      writer.constant(formatted("stride_{}", "hw"[i]), pool.window.stride[i]);
      writer.constant(formatted("pad_{}", "hw"[i]), pool.window.pad_before[i]);
    }
    writer.constant("pitch", tiles.result_pitch);
    writer.alias("Half", stored_type(shape_.pool ? operands_.epilogue.result.dtype : DType::F16));
    writer.flag("checks_overflow", operands_.epilogue.overflow_fault != 0);
  }

  HaloShape shape_;
  HaloOperands operands_;
};

// Against the matmul's tiles, whose panels have 128 bytes of channels, and which few pixels leave time to
// spare. In a volume, each plane of taps is as much work as an image.
bool gains_from_halo(const HaloShape& shape, int64_t pixels) {
  constexpr int64_t kPanel = 64, kManyPixels = 32768;
  const auto& [stride, dilation, before, after] = shape.window;
  if (pixels * shape.taps[0] < kManyPixels || std::max(dilation[0], dilation[1]) > 2) return false;
  if (shape.element_bytes == 1)
    return shape.taps[1] * shape.taps[2] > 1 && shape.channels < 2 * kPanel && shape.filters <= 2 * kPanel;
  if (shape.taps[1] * shape.taps[2] == 1) {
    return stride[0] * stride[1] == 1 &&
           (shape.channels < kPanel || (shape.filters < kPanel && shape.channels <= 4 * kPanel));
  }
  return shape.filters < kPanel ||
         (shape.channels != kPanel && shape.channels < kPanel * 3 / 2 && shape.filters <= 2 * kPanel);
}

HaloOperands operands_of(const ir::op::Convolution& op, const NodeContext& context, bool gathers) {
  HaloOperands operands{context.inputs[0], context.inputs[1], context.epilogue};
  auto& [input, weights, epilogue, patches, pooled] = operands;
  const bool is_volume = !op.depth.empty();
  if (!is_volume) {
    const std::vector<std::vector<int>> with_plane{{0}, {}, {1}, {2}, {3}};
    input = input.regrouped(with_plane), weights = weights.regrouped(with_plane),
    epilogue = epilogue.regrouped(with_plane);
  }
  const Shape filter = weights.layout.shape();
  const ir::Window depth = is_volume ? op.depth_window() : ir::Window{};
  // A pointwise layer's pixels are one long row, which tiles of any width fill.
  if (filter[1] * filter[2] * filter[3] == 1 && op.window == ir::Window{} && depth == ir::Window{}) {
    const std::vector<std::vector<int>> as_row{{}, {}, {}, {0, 1, 2, 3}, {4}};
    input = input.regrouped(as_row), epilogue = epilogue.regrouped(as_row);
  }
  const Size planes = epilogue.result.layout.size(1);
  epilogue = epilogue.regrouped({{0, 1}, {2}, {3}, {4}});
  weights = gathers ? weights.regrouped({{0}, {1, 2}, {3, 4}}) : weights.regrouped({{0}, {1, 2, 3}, {4}});
  patches = {op.window,
             {filter[2].constant(), filter[3].constant()},
             epilogue.result.layout.shape(),
             Patches::Depth{depth, filter[1].constant(), planes}};
  return operands;
}

}  // namespace

std::shared_ptr<const Problem> pooled_halo(const Problem& convolution, const Pooling& pooling) {
  const auto* halo = dynamic_cast<const HaloConvolution*>(&convolution);
  return halo != nullptr ? halo->followed_by(pooling) : nullptr;
}

Variants lower_halo(const ir::op::Convolution& op, const NodeContext& context) {
  const ir::Node& node = *context.node;
  const Shape& filter = node.inputs[1]->shape;
  const DType dtype = context.inputs[0].dtype;
  if (op.groups != 1 || !(is_half(dtype) || (is_narrow(dtype) && context.machine.target->has_wgmma)) ||
      context.machine.has_mfma() || context.epilogue.live || !product(filter).is_constant() ||
      product(filter) == 0)
    return {};
  const bool is_stem = ir::is_stem(node), gathers = !divisible(filter.back(), row_alignment(dtype));
  if (gathers && !is_stem) return {};
  HaloOperands operands = operands_of(op, context, gathers);
  auto& [input, weights, epilogue, patches, pooled] = operands;
  HaloShape shape{.machine = context.machine,
                  .window = op.window,
                  .taps = {patches.depth->taps, patches.taps[0], gathers ? 1 : patches.taps[1]},
                  .channels = weights.layout.size(2).constant(),
                  .filters = filter[0].constant(),
                  .stem_channels = gathers ? filter.back().constant() : 0,
                  .epilogue_cost = instructions_in(epilogue.expr),
                  .element_bytes = size_of(dtype),
                  .result_bytes = size_of(epilogue.result.dtype)};
  for (const View& operand : epilogue.operands)
    shape.tile_operands += varies_along(operand.layout, 2) ? 1 : 0;
  if (!(is_stem || gains_from_halo(shape, operands.pixels().max())) || halo_candidates(shape).empty())
    return {};

  if (!gathers) {
    input = in_chunks(input, context), weights = in_chunks(weights, context);
  } else {
    if (!has_ascending_strides(input) || input.buffer == View::kNoBuffer || input.layout.axes[2].size() > 1)
      input = context.copy(input, dense(input.layout.shape()));
    weights = context.copy(weights, pitched(weights.layout.shape(), 8));
  }
  return only<HaloConvolution>(shape, std::move(operands));
}

}  // namespace ingot::codegen
