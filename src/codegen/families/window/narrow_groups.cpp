// Convolution in narrow groups: kernels/window/narrow_groups.cuh.
#include <algorithm>

#include "codegen/families/window/window.h"
#include "codegen/steps/ranges.h"

namespace ingot::codegen {
namespace {

constexpr int kMostWeightRegisters = 112, kWidestSlab = 128, kMostWarps = 8;

struct GroupTiles {
  int height = 4, width = 4;  // in pixels of the result
  int slab = 0;               // filters of a block
  int warps_down = 1, tiles_each = 1;

  int warps() const { return slab / 16 * warps_down; }
};

struct GroupShape {
  ir::Window window;
  std::array<int64_t, 2> taps;
  int64_t groups, channels, filters;  // the last two of one group

  int64_t depths() const { return blocks_of(taps[0] * taps[1] * blocks_of(channels, 8), 2); }
  int64_t halo_pixels(const GroupTiles& tiles) const {
    const auto side = [&](int i, int length) {
      return (length - 1) * window.stride[i] + (taps[i] - 1) * window.dilation[i] + 1;
    };
    return side(0, tiles.height) * side(1, tiles.width);
  }
  int64_t pixel_bytes(const GroupTiles& tiles) const {
    return (tiles.slab / filters * channels / 8 | 1) * 16;
  }
  int64_t shared_bytes(const GroupTiles& tiles) const {
    constexpr int64_t kSumsOfWarp = int64_t{16} * 24 * 4;
    return (tiles.tiles_each > 1 ? 2 : 1) * halo_pixels(tiles) * pixel_bytes(tiles) +
           tiles.warps() * kSumsOfWarp;
  }
  // Whole groups and whole warps.
  std::vector<int> slabs() const {
    std::vector<int> found;
    for (int slab = 16; slab <= kWidestSlab; slab += 16) {
      if (slab % filters == 0 && groups * filters % slab == 0) found.push_back(slab);
    }
    return found;
  }
};

class NarrowGroups : public Problem {
 public:
  // The weights are [filters, taps, channels].
  NarrowGroups(const NodeContext& context, const GroupShape& groups, const View& input, const View& weights)
      : Problem({"window/narrow_groups.cuh", "narrow_groups", true}, "narrow_groups",
                convolution_footprint(*context.node, input, weights, Rate::Half).finish(context.epilogue)),
        machine_(context.machine),
        groups_(groups),
        input_(input),
        weights_(weights),
        epilogue_(context.epilogue),
        shape_(context.node->shape) {}

  Variants split(const Cuts& cuts) const override {
    Variants variants =
        split_range(shape_[0] * shape_[1] * shape_[2], cuts.wanting({1 << 10, 1 << 13, 1 << 16}), shape_);
    for (Variant& variant : variants) {
      std::vector<int64_t> sizes;
      for (const Size& size : shape_) sizes.push_back(size.evaluate(variant.sample));
      const ir::Window& window = groups_.window;
      variant.problem = shared_from_this();
      variant.key = formatted(
          "narrow groups {} {} of {} to {} taps {}x{} stride {}x{} dilation {}x{} operands={}", input_.dtype,
          sizes, groups_.channels, groups_.filters, groups_.taps[0], groups_.taps[1], window.stride[0],
          window.stride[1], window.dilation[0], window.dilation[1], epilogue_.operands.size());
      add_candidates(variant, sizes);
    }
    return variants;
  }

  Resources resources(const Candidate& candidate) const override {
    const auto& tiles = candidate.as<GroupTiles>();
    const Size count = shape_[0] * ceil_div(shape_[1], tiles.height) * ceil_div(shape_[2], tiles.width);
    return {ceil_div(count, tiles.tiles_each) * floor_div(shape_[3], tiles.slab), tiles.warps() * 32,
            static_cast<int>(groups_.shared_bytes(tiles))};
  }

  Rendered render(const Candidate& candidate, const Hints& hints) const override {
    const auto& tiles = candidate.as<GroupTiles>();
    const Names pixel{"n", "h", "w", "c"};
    const int lanes = widest_lanes({epilogue_.result}, shape_[3]);
    Writer writer(*this, candidate, hints);
    writer.alias("Half", stored_type(input_.dtype));
    writer.constant("tile_h", tiles.height), writer.constant("tile_w", tiles.width);
    writer.constant("slab", tiles.slab), writer.constant("tiles_each", tiles.tiles_each);
    writer.flag("weights_are_settled", weights_.is_settled() && !epilogue_.result.is_weight);
    writer.lanes(lanes);
    render_window(writer, groups_.window, groups_.taps, input_.layout.shape(), shape_,
                  formatted("group_channels = {}, group_filters = {}", groups_.channels, groups_.filters));
    writer.size_function("images", shape_[0]);
    writer.size_function("slabs", floor_div(shape_[3], tiles.slab));
    writer.address_functions("input", input_, pixel);
    writer.load_function("weights", weights_, {"filter", "tap", "c"}, 2);
    render_epilogue(writer, epilogue_, pixel, lanes);
    return writer.finish();
  }

 private:
  // It counts the clocks of the busiest multiprocessor. Blocks that share one hide each other's latency.
  double estimate(const std::vector<int64_t>& sizes, const GroupTiles& tiles) const {
    constexpr double kLaunch = 2500, kLatency = 1500, kL2Rate = 28, kMatrixLoad = 4, kMaskedLoad = 6,
                     kEpilogue = 24, kLoneWarp = 5;
    constexpr double kBarrier = 150, kShortRowBytes = 32;
    const Card& card = machine_.target->card;
    const auto real = [](int64_t value) { return static_cast<double>(value); };
    const int64_t count = sizes[0] * blocks_of(sizes[1], tiles.height) * blocks_of(sizes[2], tiles.width);
    const int64_t rounds =
        blocks_of(blocks_of(count, tiles.tiles_each) * (sizes[3] / tiles.slab), machine_.multiprocessors());
    const int64_t registers = (4 * groups_.depths() + 56) * tiles.warps() * 32;
    const double resident = real(std::clamp<int64_t>(
        std::min(card.registers / registers,
                 card.shared_bytes / (groups_.shared_bytes(tiles) + kReservedSharedBytes)),
        1, rounds));
    const double loads = real(groups_.depths() * (groups_.filters % 16 == 0 ? 1 : 2));
    const double each_warp =
        real(blocks_of(blocks_of(int64_t{tiles.height} * tiles.width, 16), tiles.warps_down)) *
        (loads * (groups_.channels == 4 ? kMaskedLoad : kMatrixLoad) + kEpilogue);
    const double multiply = each_warp * std::max<double>(tiles.warps(), 4 * kLoneWarp / resident);
    const double move =
        (real(groups_.halo_pixels(tiles)) * (real(groups_.pixel_bytes(tiles)) + kShortRowBytes) +
         2.0 * tiles.height * tiles.width * tiles.slab) /
        kL2Rate;
    const double weights = real(groups_.depths()) * tiles.warps() * 512 / kL2Rate;
    const double block = weights + kLatency / resident +
                         tiles.tiles_each * (std::max(multiply, move) + kBarrier / resident) +
                         std::min(multiply, move) / resident;
    return machine_.seconds_of(kLaunch + real(rounds) * block);
  }

  void add_candidates(Variant& variant, const std::vector<int64_t>& sizes) const {
    GroupTiles tiles;
    for (const int slab : groups_.slabs()) {
      for (const auto& [height, width] : {std::pair{4, 4},
                                          {4, 8},
                                          {7, 7},
                                          {8, 8},
                                          {4, 16},
                                          {8, 14},
                                          {8, 16},
                                          {4, 28},
                                          {14, 14},
                                          {16, 16}}) {
        for (const auto& [warps_down, tiles_each] :
             {std::pair{1, 1}, {2, 1}, {4, 1}, {1, 2}, {2, 2}, {1, 4}, {2, 4}, {1, 8}, {2, 8}}) {
          tiles = {height, width, slab, warps_down, tiles_each};
          if (tiles.warps() > kMostWarps || 16 * warps_down > height * width ||
              groups_.shared_bytes(tiles) > machine_.target->portable_shared_bytes)
            continue;
          variant.candidates.push_back(
              {formatted("{}x{}x{}_warps{}_tiles{}", height, width, slab, tiles.warps(), tiles_each),
               estimate(sizes, tiles), tiles});
        }
      }
    }
    variant.sort_candidates();
    variant.candidates.resize(std::min<size_t>(variant.candidates.size(), 24));
  }

  Machine machine_;
  GroupShape groups_;
  View input_, weights_;
  Epilogue epilogue_;
  Shape shape_;  // of the result
};

}  // namespace

Variants lower_narrow_groups(const ir::op::Convolution& op, const NodeContext& context) {
  View input = context.inputs[0], weights = context.inputs[1].regrouped({{0}, {1, 2}, {3}});
  const Shape filter = context.inputs[1].layout.shape();
  const GroupShape groups{op.window,
                          {filter[1].constant(), filter[2].constant()},
                          op.groups,
                          filter[3].constant(),
                          filter[0].constant() / op.groups};
  const bool is_whole =
      (groups.channels % 8 == 0 && groups.filters % 8 == 0) || (groups.channels == 4 && groups.filters == 4);
  if (op.groups == 1 || !is_half(input.dtype) || context.machine.has_mfma() || !is_whole ||
      groups.channels % 64 == 0 || groups.filters == 0 || 4 * groups.depths() > kMostWeightRegisters ||
      groups.slabs().empty() || (input.layout.size(1) * input.layout.size(2)).min() == 0 ||
      groups.shared_bytes({.slab = groups.slabs()[0]}) > context.machine.target->portable_shared_bytes)
    return {};
  input = in_chunks(input, context);
  if (!is_vector(weights.layout, 2, 2)) weights = context.copy(weights, dense(weights.layout.shape()));
  return only<NarrowGroups>(context, groups, input, weights);
}

}  // namespace ingot::codegen
