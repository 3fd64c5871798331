// A convolution is a matmul whose left operand has a row for each output pixel.
#include <algorithm>

#include "codegen/families/matmul/halo.h"
#include "codegen/families/matmul/product.h"
#include "codegen/families/window/window.h"
#include "codegen/render/tma.h"

namespace ingot::codegen {
namespace {

constexpr int64_t kNarrowestGroup = 8;  // filters that are worth a tile

bool is_pointwise(const Patches& patches) {
  return patches.taps == std::array<int64_t, 2>{1, 1} && patches.window == ir::Window{};
}

// The limits of an im2col tensor map.
bool im2col_can_describe(const Patches& patches) {
  const ir::Window& window = patches.window;
  for (int i = 0; i < 2; ++i) {
    const int64_t reach = (patches.taps[i] - 1) * window.dilation[i];
    if (window.stride[i] > 8 || window.pad_before[i] > 127 || window.pad_after[i] > 127 || reach > 127)
      return false;
  }
  return true;
}

// Unlike a tiled map, an im2col map has an axis for each of the input's, so none may be split or repeated.
bool is_plain_strided(const View& view) {
  const auto& axes = view.layout.axes;
  const auto is_plain = [&](const Axis& axis) {
    return axis.empty() || (axis.size() == 1 && axis[0].stride != 0 && axis[0].stride.min() >= 0 &&
                            (&axis == &axes.back() || divisible(axis[0].stride, row_alignment(view.dtype))));
  };
  return std::ranges::all_of(axes, is_plain) &&
         tma_can_describe(view.regrouped({{view.layout.rank() - 2}, {view.layout.rank() - 1}}));
}

View plain_strided(const View& view, const NodeContext& context) {
  return is_plain_strided(view) ? view
                                : context.copy(view, pitched(view.layout.shape(), row_alignment(view.dtype)));
}

// Without padding or dilation, a row of taps is contiguous in a dense input. Read as the channels of
// overlapping pixels, it fills panels of 64 that a narrow input would leave mostly empty.
bool merge_row_of_taps(View& input, Patches& patches) {
  ir::Window& window = patches.window;
  const Size channels = input.layout.size(3);
  const Axis& columns = input.layout.axes[2];
  if (divisible(channels, 64) || patches.taps[1] == 1 || window.dilation[1] != 1 ||
      window.pad_before[1] != 0 || window.pad_after[1] != 0 || columns.empty() || columns.size() > 1 ||
      columns[0].stride != channels || (channels != 1 && input.layout.axes[3] != Axis{{channels, 1}})) {
    return false;
  }
  View merged = input;
  merged.layout.axes[2] = {{patches.output[2], channels * window.stride[1]}};
  merged.layout.axes[3] = {{channels * patches.taps[1], 1}};
  if (!is_plain_strided(merged)) return false;
  input = merged;
  patches.taps[1] = window.stride[1] = 1;
  return true;
}

Variants lower_tiled(const NodeContext& context, const Epilogue& epilogue, Patches patches) {
  const View& filter = context.inputs[1];
  const bool is_grouped = epilogue.result.layout.size(0) != 1;
  if (!is_grouped && is_pointwise(patches)) {
    const std::vector<std::vector<int>> matrix{{}, {0, 1, 2}, {3}};
    return lower_product({.machine = context.machine,
                          .a = tma_operand(context.inputs[0].regrouped(matrix), context),
                          .b = tma_operand(filter.regrouped(matrix), context),
                          .epilogue = epilogue});
  }
  // A merged row may be aligned for TMA where a single pixel is not.
  View input = context.inputs[0];
  const bool merges = !is_grouped && (merge_row_of_taps(input, patches) ||
                                      merge_row_of_taps(input = plain_strided(input, context), patches));
  input = plain_strided(input, context);
  const View taps = merges ? filter.regrouped({{1}, {0}, {2, 3}}) : filter.regrouped({{1, 2}, {0}, {3}});
  return lower_product({.machine = context.machine,
                        .a = input,
                        .b = plain_strided(taps, context),
                        .epilogue = epilogue,
                        .patches = patches});
}

// [batch, m, n] with the groups as the batch. Fails where a view splits its channels some other way.
std::optional<Epilogue> by_group(Epilogue epilogue, int64_t groups) {
  bool fits = true;
  const auto split = [&](View& view) {
    const Axis rows = view.layout.axes[1];
    const Size channels = view.layout.size(2);
    const auto parts =
        reshape({view.layout.offset, {view.layout.axes[2]}}, {groups, floor_div(channels, groups)});
    if (parts) view.layout.axes = {parts->axes[0], rows, parts->axes[1]};
    fits = fits && parts;
  };
  std::for_each(epilogue.operands.begin(), epilogue.operands.end(), split);
  split(epilogue.result);
  return fits ? std::optional(epilogue) : std::nullopt;
}

Variants lower_plain(const NodeContext& context, const Epilogue& epilogue, const Patches& patches,
                     int64_t groups) {
  const View &input = context.inputs[0], &filter = context.inputs[1];
  const Shape shape = filter.layout.shape();
  const int64_t group_channels = shape[3].constant(), group_filters = shape[0].constant() / groups;
  const Size k = shape[1] * shape[2] * shape[3];
  const auto render_input = [=](Writer& writer, int lanes) {
    render_window(writer, patches.window, patches.taps, input.layout.shape(), patches.output,
                  formatted("group_channels = {}, group_filters = {}", std::max<int64_t>(group_channels, 1),
                            group_filters));
    writer.load_function("input", input, {"image", "h", "w", "c"}, lanes);
  };
  View weights = filter.regrouped({{1, 2, 3}, {0}});
  const auto footprint = [&] {
    return convolution_footprint(*context.node, input, weights, plain_rate(input.dtype));
  };
  if (const auto grouped = by_group(epilogue, groups);
      grouped && (group_filters >= kNarrowestGroup || k == 0)) {
    return lower_plain_product(context.machine, "convolution", footprint(), *grouped, k, [=](Writer& writer) {
      render_input(writer, 1);
      writer.load_function("weights", weights, {"depth", "filter"}, 1);
      writer.function("auto a(Index group, Index pixel, Index depth)",
                      {"return patch_element<Window>(*this, group, pixel, depth);"});
      writer.function("auto b(Index group, Index row, Index depth)",
                      {"return weights(depth, group * Window::group_filters + row);"});
    });
  }

  const bool is_depthwise = group_channels == 1 && group_filters == 1;
  const int lanes = map_lanes(context.epilogue, is_depthwise ? shape[0] : group_filters);
  if (!is_vector(weights.layout, 1, lanes)) weights = context.copy(weights, dense(weights.layout.shape()));
  return lower_map(kWindow, "direct_convolution", footprint(), context.epilogue, lanes, [=](Writer& writer) {
    render_input(writer, is_depthwise ? lanes : widest_lanes({input}, group_channels));
    writer.load_function("weights", weights, {"depth", "filter"}, lanes);
    return Names{
        formatted("return convolve<Window, {0}>(*this, i / {1}, i % {1});", sum_type(input.dtype), shape[0])};
  });
}

Variants lower_volume(const ir::op::Convolution& op, const NodeContext& context) {
  const Shape filter = context.inputs[1].layout.shape(), &shape = context.node->shape;
  Patches patches{op.window,
                  {filter[2].constant(), filter[3].constant()},
                  {shape[0] * shape[1], shape[2], shape[3], shape[4]}};
  patches.depth = {op.depth_window(), filter[1].constant(), shape[1]};
  return lower_product({.machine = context.machine,
                        .a = plain_strided(context.inputs[0], context),
                        .b = plain_strided(context.inputs[1].regrouped({{1, 2, 3}, {0}, {4}}), context),
                        .epilogue = context.epilogue.regrouped({{}, {0, 1, 2, 3}, {4}}),
                        .patches = patches});
}

}  // namespace

void Patches::render(Writer& writer, const View& input, std::string constants) const {
  const Shape shape = input.layout.shape();
  if (depth) {
    constants += formatted(", taps_d = {}, stride_d = {}, dilation_d = {}, pad_d = {}", depth->taps,
                           depth->window.stride[0], depth->window.dilation[0], depth->window.pad_before[0]);
  }
  render_window(writer, window, taps, {shape.end() - 4, shape.end()}, output, constants);
  if (!depth) return;
  writer.size_function("planes", shape[1]);
  writer.size_function("out_planes", depth->planes);
}

Variants lower_op(const ir::op::Convolution& op, const NodeContext& context) {
  if (Variants halo = lower_halo(op, context); !halo.empty()) return halo;
  if (!op.depth.empty()) return lower_volume(op, context);
  const Shape input = context.inputs[0].layout.shape(), filter = context.inputs[1].layout.shape();
  const Patches patches{op.window, {filter[1].constant(), filter[2].constant()}, context.node->shape};
  const Epilogue epilogue = context.epilogue.regrouped({{}, {0, 1, 2}, {3}});
  if (Variants narrow = lower_narrow_groups(op, context); !narrow.empty()) return narrow;
  if (Variants strips = lower_small_groups(op, context); !strips.empty()) return strips;
  const auto plain = [&] { return lower_plain(context, epilogue, patches, op.groups); };
  const Size pixels = input[1] * input[2], k = filter[1] * filter[2] * filter[3].constant();
  const auto grouped = op.groups == 1 ? epilogue : by_group(epilogue, op.groups);
  const bool groups_suit = op.groups == 1 || (divisible(filter[3], row_alignment(context.inputs[0].dtype)) &&
                                              filter[0].constant() >= kNarrowestGroup * op.groups);
  Patches mapped = patches;  // a merged row of taps may have any stride and length
  if (View merged = context.inputs[0]; op.groups == 1) merge_row_of_taps(merged, mapped);
  const bool is_tiled = grouped && groups_suit && pixels != 0 && suits_tiles(context, *grouped, k) &&
                        im2col_can_describe(mapped);
  if (!is_tiled) return plain();
  return unless_empty(pixels, epilogue.result, lower_tiled(context, *grouped, patches), plain);
}

}  // namespace ingot::codegen
