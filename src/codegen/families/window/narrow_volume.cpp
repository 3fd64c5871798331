// 3-D convolution with few channels or few filters: kernels/window/narrow_volume.cuh.
#include <algorithm>
#include <numeric>

#include "codegen/families/window/window.h"
#include "codegen/steps/ranges.h"

namespace ingot::codegen {
namespace {

constexpr int64_t kNarrowest = 32;       // channels or filters; with more of both, a matmul's tiles are full
constexpr int64_t kMostHeldWords = 176;  // of sums and weights in a thread
constexpr int64_t kMostUnrolledMmas = 1024;

struct VolumeTiles {
  int warps, rows, width;  // a warp makes `rows` rows of 16 pixels
  int slab, step_channels;

  int height() const { return warps / (width / 16) * rows; }
};

struct VolumeShape {
  ir::Window window, depth;
  std::array<int64_t, 2> taps;
  int64_t depth_taps, channels, filters;

  int64_t span(int side, int64_t results) const {
    return (results - 1) * window.stride[side] + (taps[side] - 1) * window.dilation[side] + 1;
  }
  int64_t halo_pixels(const VolumeTiles& tiles) const {
    return span(0, tiles.height()) * span(1, tiles.width);
  }
  int64_t weight_bytes(const VolumeTiles& tiles) const {
    return 2 * depth_taps * taps[0] * taps[1] * channels * tiles.slab;
  }
  int64_t shared_bytes(const VolumeTiles& tiles) const {
    return 2 * halo_pixels(tiles) * (tiles.step_channels / 8 | 1) * 16 + weight_bytes(tiles);
  }
  int64_t held_words(const VolumeTiles& tiles) const {
    return tiles.rows * tiles.slab / 2 +
           std::min(taps[0], (tiles.rows - 1) * window.stride[0] + 1) * tiles.slab / 4;
  }
  int64_t row_depths(const VolumeTiles& tiles) const { return blocks_of(taps[1] * tiles.step_channels, 16); }
  // Of a warp in one step.
  int64_t mmas(const VolumeTiles& tiles) const {
    return row_depths(tiles) * taps[0] * tiles.rows * tiles.slab / 8;
  }

  // Each with the most channels in a step that leave it room.
  std::vector<VolumeTiles> tilings(const Machine& machine) const {
    std::vector<VolumeTiles> all;
    const auto fits = [&](const VolumeTiles& tiles) {
      return shared_bytes(tiles) <= machine.target->shared_bytes && mmas(tiles) <= kMostUnrolledMmas;
    };
    for (int slab = 16; slab <= 64 && slab < std::max<int64_t>(2 * filters, 32); slab *= 2) {
      for (const auto& [warps, width] : {std::pair{4, 16}, {8, 16}, {8, 32}}) {
        for (int rows = 1; rows <= 8; rows *= 2) {
          VolumeTiles tiles{warps, rows, width, slab, static_cast<int>(std::gcd(channels, kNarrowest))};
          while (tiles.step_channels > 8 && !fits(tiles)) tiles.step_channels /= 2;
          if (fits(tiles) && held_words(tiles) <= kMostHeldWords) all.push_back(tiles);
        }
      }
    }
    return all;
  }
};

class NarrowVolume : public Problem {
 public:
  // The weights are [filters, taps, channels].
  NarrowVolume(const NodeContext& context, const VolumeShape& volume, const View& input, const View& weights)
      : Problem({"window/narrow_volume.cuh", "narrow_volume", true}, "narrow_volume",
                Footprint()
                    .read(input)
                    .read(weights)
                    .finish(context.epilogue)
                    .multiply(Rate::Half,
                              [&] {
                                return 2 * product(context.node->shape) * weights.layout.size(1) *
                                       volume.channels;
                              })),
        machine_(context.machine),
        volume_(volume),
        input_(input),
        weights_(weights),
        epilogue_(context.epilogue),
        shape_(context.node->shape) {}

  Variants split(const Cuts& cuts) const override {
    Variants variants =
        split_range(product({shape_.begin(), shape_.end() - 1}), cuts.wanting({1 << 14, 1 << 17}), shape_);
    const ir::Window &window = volume_.window, &depth = volume_.depth;
    for (Variant& variant : variants) {
      const auto sizes = transformed(shape_, [&](const Size& size) { return size.evaluate(variant.sample); });
      variant.problem = shared_from_this();
      variant.key =
          formatted("narrow volume {} {} of {} taps {}x{}x{} stride {}x{}x{} dilation {}x{} operands={}",
                    input_.dtype, sizes, volume_.channels, volume_.depth_taps, volume_.taps[0],
                    volume_.taps[1], depth.stride[0], window.stride[0], window.stride[1], window.dilation[0],
                    window.dilation[1], epilogue_.operands.size());
      for (const VolumeTiles& tiles : volume_.tilings(machine_)) {
        variant.candidates.push_back(
            {formatted("{}x{}x{}_warps{}", tiles.height(), tiles.width, tiles.slab, tiles.warps),
             estimate(tiles, {sizes.begin(), sizes.end()}), tiles});
      }
      variant.sort_candidates();
    }
    return variants;
  }

  Resources resources(const Candidate& candidate) const override {
    const auto& tiles = candidate.as<VolumeTiles>();
    return {.blocks = blocks_for_slab(tiles, shape_) * slabs(tiles),
            .threads = 32 * tiles.warps,
            .shared_bytes = static_cast<int>(volume_.shared_bytes(tiles)),
            .resident = resident(tiles)};
  }

  Rendered render(const Candidate& candidate, const Hints& hints) const override {
    const auto& tiles = candidate.as<VolumeTiles>();
    const Names voxel{"n", "z", "h", "w", "c"};
    const Shape input = input_.layout.shape();
    const ir::Window& depth = volume_.depth;
    const int lanes = std::min(widest_lanes({epilogue_.result}, shape_[4]), tiles.slab / 4);
    Writer writer(*this, candidate, hints);
    writer.alias("Half", stored_type(input_.dtype));
    writer.constant("rows", tiles.rows), writer.constant("tile_w", tiles.width);
    writer.constant("slab", tiles.slab), writer.constant("step_channels", tiles.step_channels);
    writer.flag("weights_are_settled", weights_.is_settled() && !epilogue_.result.is_weight);
    writer.lanes(lanes);
    render_window(
        writer, volume_.window, volume_.taps, {input.begin() + 1, input.end()},
        {shape_.begin() + 1, shape_.end()},
        formatted("channels = {}, taps_d = {}, stride_d = {}, dilation_d = {}, pad_d = {}", volume_.channels,
                  volume_.depth_taps, depth.stride[0], depth.dilation[0], depth.pad_before[0]));
    writer.size_function("images", shape_[0]);
    writer.size_function("planes", input[1]);
    writer.size_function("out_planes", shape_[1]);
    writer.size_function("filters", shape_[4]);
    writer.size_function("slabs", slabs(tiles));
    writer.address_functions("input", input_, voxel);
    writer.address_functions("weights", weights_, {"filter", "tap", "c"});
    render_epilogue(writer, epilogue_, voxel, lanes);
    return writer.finish();
  }

 private:
  int64_t slabs(const VolumeTiles& tiles) const { return blocks_of(volume_.filters, tiles.slab); }
  static Size count(const VolumeTiles& tiles, const Shape& shape) {
    return shape[0] * shape[1] * ceil_div(shape[2], tiles.height()) * ceil_div(shape[3], tiles.width);
  }
  int resident(const VolumeTiles& tiles) const {
    constexpr int64_t kHalfOfTheWords =
        64;  // with which two blocks of eight warps still have registers for the rest
    const bool fits = volume_.shared_bytes(tiles) <= machine_.shared_bytes_for(2);
    return fits && (tiles.warps == 4 || volume_.held_words(tiles) <= kHalfOfTheWords) ? 2 : 1;
  }
  // Blocks stay, so that each loads its weights once.
  Size blocks_for_slab(const VolumeTiles& tiles, const Shape& shape) const {
    return min(count(tiles, shape),
               std::max<int64_t>(int64_t{machine_.multiprocessors()} * resident(tiles) / slabs(tiles), 1));
  }

  // In clocks of a multiprocessor, where either the tensor cores or ldmatrix bound the products.
  double estimate(const VolumeTiles& tiles, const Shape& shape) const {
    constexpr double kEachMma = 1.6, kEachMatrixLoad = 4, kEachCopy = 0.3, kEachResult = 0.08,
                     kWeightBytes = 40;
    constexpr double kEachStep = 500, kFewWarps = 1.4, kLaunch = 3000;
    const int64_t blocks = std::max<int64_t>(blocks_for_slab(tiles, shape).constant(), 1);
    const int64_t together = blocks_of(blocks * slabs(tiles), machine_.multiprocessors());
    const int64_t input_rows = std::min(volume_.span(0, tiles.rows), tiles.rows * volume_.taps[0]);
    const int64_t loads =
        volume_.row_depths(tiles) *
        (input_rows * std::gcd(volume_.window.stride[1], int64_t{8}) + volume_.taps[0] * tiles.slab / 16);
    const double products = std::max(kEachMma * static_cast<double>(volume_.mmas(tiles)),
                                     kEachMatrixLoad * static_cast<double>(loads)) *
                            tiles.warps * (tiles.warps * together < 8 ? kFewWarps : 1);
    const int64_t copies = volume_.halo_pixels(tiles) * tiles.step_channels / 8,
                  steps = volume_.depth_taps * volume_.channels / tiles.step_channels;
    const double step =
        (products + kEachCopy * static_cast<double>(copies)) * static_cast<double>(together) + kEachStep;
    const double tile =
        static_cast<double>(steps) * step +
        kEachResult * static_cast<double>(together * tiles.height() * tiles.width * tiles.slab);
    return machine_.seconds_of(static_cast<double>(blocks_of(count(tiles, shape).constant(), blocks)) * tile +
                               static_cast<double>(together * volume_.weight_bytes(tiles)) / kWeightBytes +
                               kLaunch);
  }

  Machine machine_;
  VolumeShape volume_;
  View input_, weights_;
  Epilogue epilogue_;
  Shape shape_;  // of the result
};

}  // namespace

Variants lower_narrow_volume(const ir::op::Convolution& op, const NodeContext& context) {
  const auto filter =
      transformed(context.inputs[1].layout.shape(), [](const Size& size) { return size.constant(); });
  const VolumeShape volume{op.window, op.depth_window(), {filter[2], filter[3]},
                           filter[1], filter[4],         filter[0]};
  const std::vector<VolumeTiles> tilings = volume.tilings(context.machine);
  // With many channels, the weights must leave room for all the filters at once.
  const auto suits = [&](const VolumeTiles& tiles) {
    return volume.channels <= kNarrowest || (volume.filters <= kNarrowest && tiles.slab >= volume.filters &&
                                             tiles.height() * tiles.width >= 256);
  };
  if (!is_half(context.inputs[0].dtype) || context.machine.has_mfma() || volume.filters == 0 ||
      std::ranges::none_of(tilings, suits))
    return {};
  return only<NarrowVolume>(context, volume, in_chunks(context.inputs[0], context),
                            in_chunks(context.inputs[1].regrouped({{0}, {1, 2, 3}, {4}}), context));
}

}  // namespace ingot::codegen
