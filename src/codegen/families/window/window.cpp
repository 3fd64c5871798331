#include "codegen/families/window/window.h"

#include <algorithm>

#include "codegen/render/tma.h"

namespace ingot::codegen {
namespace {

struct PlainPool : Described, Pooling {
  PlainPool(const Variants& alone, const Pooling& pooling) : Described(alone), Pooling(pooling) {}
};

}  // namespace

void render_window(Writer& writer, const ir::Window& window, std::array<int64_t, 2> taps, const Shape& input,
                   const Shape& output, const std::string& constants) {
  writer.member("struct Window {");
  for (int i = 0; i < 2; ++i) {
    writer.member(formatted(
        "  static constexpr int taps_{0} = {1}, stride_{0} = {2}, dilation_{0} = {3}, pad_{0} = {4};",
        "hw"[i], taps[i], window.stride[i], window.dilation[i], window.pad_before[i]));
  }
  if (!constants.empty()) writer.member(formatted("  static constexpr int {};", constants));
  writer.member("};");
  writer.size_function("height", input[1]);
  writer.size_function("width", input[2]);
  writer.size_function("out_height", output[1]);
  writer.size_function("out_width", output[2]);
}

Footprint convolution_footprint(const ir::Node& node, const View& input, const View& filter, Rate rate) {
  const Shape& weights = node.inputs[1]->shape;
  const Size taps = weights[1] * weights[2], pixels = node.shape[0] * node.shape[1] * node.shape[2];
  return Footprint().read(input, pixels * taps * input.layout.size(3)).read(filter).multiply(rate, [&] {
    return is_float(input.dtype) ? 2 * product(node.shape) * taps * weights[3] : 0;
  });
}

bool has_ascending_strides(const View& view) {
  const auto ascends = [](const Mode& mode) { return mode.stride.min() >= 0; };
  return std::ranges::all_of(view.layout.axes,
                             [&](const Axis& axis) { return std::ranges::all_of(axis, ascends); });
}

View in_chunks(const View& view, const NodeContext& context) {
  const bool suits = is_vector(view.layout, view.layout.rank() - 1, row_alignment(view.dtype)) &&
                     has_ascending_strides(view);
  return suits ? view : context.copy(view, dense(view.layout.shape()));
}

Variants lower_op(const ir::op::Pool& op, const NodeContext& context) {
  if (Variants strips = lower_overlapping_pool(op, context); !strips.empty()) return strips;
  const View& input = context.inputs[0];
  const Shape& shape = context.node->shape;
  const int lanes = map_lanes(context.epilogue, shape[3]);
  const Variants alone =
      lower_map(kWindow, "pool", Footprint().read(input, product(shape) * op.size[0] * op.size[1]),
                context.epilogue, lanes, [=](Writer& writer) {
                  render_window(writer, op.window, op.size, input.layout.shape(), shape);
                  writer.load_function("input", input, {"n", "h", "w", "c"}, lanes);
                  return Names{formatted("return pool<Window, {0}<{1}>>(*this, i / {2}, i % {2});",
                                         op.kind == ir::Reduction::Max ? "Max" : "Sum", sum_type(input.dtype),
                                         writer.size(divisor(shape[3])))};
                });
  return only<PlainPool>(alone, Pooling{op, input, context.epilogue});
}

}  // namespace ingot::codegen
