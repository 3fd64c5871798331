// Convolution of few channels or few filters: kernels/matmul/halo.cuh.
#include <algorithm>

#include "codegen/families/matmul/halo_tiles.h"
#include "codegen/families/matmul/product.h"
#include "codegen/families/window/window.h"
#include "codegen/render/epilogue.h"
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

  Size pixels() const { return patches.output[0] * patches.output[1] * patches.output[2]; }
};

Footprint halo_footprint(const HaloOperands& operands) {
  const Shape weights = operands.weights.layout.shape();
  return Footprint()
      .read(operands.input, operands.pixels() * weights[1] * weights[2])
      .read(operands.weights)
      .finish(operands.epilogue)
      .multiply(Rate::Half, [&] { return 2 * operands.pixels() * product(weights); });
}

class HaloConvolution : public Problem {
 public:
  HaloConvolution(const HaloShape& shape, HaloOperands operands)
      : Problem({shape.machine.target->has_wgmma ? "matmul/halo_sm90.cuh" : "matmul/halo_sm80.cuh",
                 "halo_convolution", true},
                "halo_convolution", halo_footprint(operands)),
        shape_(shape),
        operands_(std::move(operands)) {}

  Variants split(const Cuts& cuts) const override {
    const Shape& output = operands_.patches.output;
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
    const Shape& output = operands_.patches.output;
    const Size count = output[0] * ceil_div(output[1], tiles.height) * ceil_div(output[2], tiles.width);
    const int64_t slabs = blocks_of(shape_.filters, tiles.slab);
    const int64_t most =
        std::max<int64_t>(int64_t{shape_.machine.multiprocessors()} * tiles.resident / slabs, 1);
    return {min(count, most) * slabs, tiles.warps * 32, tiles.shared_bytes, 1, tiles.resident};
  }

  Rendered render(const Candidate& candidate, const Hints& hints) const override {
    const auto& tiles = candidate.as<HaloTiles>();
    const auto& [input, weights, epilogue, patches] = operands_;
    const int lanes = std::min(widest_lanes({epilogue.result}, shape_.filters), tiles.slab / 4);
    Writer writer(*this, candidate, hints);
    writer.alias("Half", stored_type(input.dtype));
    writer.constant("tile_h", tiles.height), writer.constant("tile_w", tiles.width);
    writer.constant("row_blocks", tiles.row_blocks), writer.constant("slab", tiles.slab);
    writer.constant("slice", tiles.slice), writer.constant("slices", shape_.channels / tiles.slice);
    writer.constant("stages", tiles.stages);
    writer.flag("gathers", shape_.gathers);
    writer.flag("weights_are_settled", weights.is_settled() && !epilogue.result.is_weight);
    writer.lanes(lanes);
    patches.render(writer, input, formatted("group_channels = {}", input.layout.size(4)));
    writer.size_function("images", patches.output[0]);
    writer.size_function("filters", shape_.filters);
    writer.size_function("slabs", blocks_of(shape_.filters, tiles.slab));
    writer.direction_function();
    writer.address_functions("input", input, {"n", "d", "h", "w", "c"});
    writer.address_functions("weights", weights, {"filter", "tap", "c"});
    render_epilogue(writer, epilogue, {"n", "h", "w", "c"}, lanes);
    return writer.finish();
  }

  bool can_reverse() const override {
    return outgrows_l2(max(product(operands_.input.layout.shape()), product(operands_.patches.output)));
  }

 private:
  HaloShape shape_;
  HaloOperands operands_;
};

// Against the matmul's tiles, whose panels have 64 channels, and which few pixels leave time to spare. In a
// volume, each plane of taps is as much work as an image.
bool gains_from_halo(const HaloShape& shape, int64_t pixels) {
  constexpr int64_t kPanel = 64, kManyPixels = 32768;
  const auto& [stride, dilation, before, after] = shape.window;
  if (pixels * shape.taps[0] < kManyPixels || std::max(dilation[0], dilation[1]) > 2) return false;
  if (shape.taps[1] * shape.taps[2] == 1) {
    return stride[0] * stride[1] == 1 &&
           (shape.channels < kPanel || (shape.filters < kPanel && shape.channels <= 4 * kPanel));
  }
  return shape.filters < kPanel ||
         (shape.channels != kPanel && shape.channels < kPanel * 3 / 2 && shape.filters <= 2 * kPanel);
}

HaloOperands operands_of(const ir::op::Convolution& op, const NodeContext& context, bool gathers) {
  HaloOperands operands{context.inputs[0], context.inputs[1], context.epilogue};
  auto& [input, weights, epilogue, patches] = operands;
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

Variants lower_halo(const ir::op::Convolution& op, const NodeContext& context) {
  const ir::Node& node = *context.node;
  const Shape& filter = node.inputs[1]->shape;
  if (op.groups != 1 || !is_half(context.inputs[0].dtype) || context.machine.has_mfma() ||
      context.epilogue.live || !product(filter).is_constant() || product(filter) == 0)
    return {};
  const bool is_stem = ir::is_stem(node), gathers = !divisible(filter.back(), 8);
  if (gathers && !is_stem) return {};
  HaloOperands operands = operands_of(op, context, gathers);
  auto& [input, weights, epilogue, patches] = operands;
  HaloShape shape{.machine = context.machine,
                  .window = op.window,
                  .taps = {patches.depth->taps, patches.taps[0], gathers ? 1 : patches.taps[1]},
                  .channels = weights.layout.size(2).constant(),
                  .filters = filter[0].constant(),
                  .gathers = gathers,
                  .epilogue_cost = instructions_in(epilogue.expr)};
  if (gathers) shape.window.stride[1] = 1;
  for (const View& operand : epilogue.operands)
    shape.tile_operands += varies_along(operand.layout, 2) ? 1 : 0;
  if (!(is_stem || gains_from_halo(shape, operands.pixels().max())) || halo_candidates(shape).empty())
    return {};

  if (!gathers) {
    input = in_chunks(input, context), weights = in_chunks(weights, context);
  } else {
    if (!has_ascending_strides(input) || input.buffer == View::kNoBuffer)
      input = context.copy(input, dense(input.layout.shape()));
    weights = context.copy(weights, pitched(weights.layout.shape(), 8));
  }
  return only<HaloConvolution>(shape, std::move(operands));
}

}  // namespace ingot::codegen
