// Convolution and pooling.
#include <algorithm>

#include "import/onnx/table.h"

namespace ingot::importer::onnx {
namespace {

size_t sides_of(const Value& x) { return with_rank(x, 3, true)->shape.size() - 2; }
std::string_view auto_pad(Op op) {
  return op.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"});
}
int64_t extent(const Integers& size, const Sliding& sliding, size_t side) {
  return (size[side] - 1) * sliding.dilation[side] + 1;
}

Sliding given_sliding(Op op, size_t sides) {
  const Integers pads = op.each("pads", 2 * sides, 0);
  if (auto_pad(op) != "NOTSET" && pads != Integers(2 * sides))
    refuse("it has both auto_pad and the pads {}", pads);
  const auto middle = pads.begin() + static_cast<std::ptrdiff_t>(sides);
  return {op.each("strides", sides, 1),
          op.each("dilations", sides, 1),
          {pads.begin(), middle},
          {middle, pads.end()}};
}

// A window's own padding is fixed. Where auto_pad asks for one that varies, x is padded with `filling`
// instead.
Sliding sliding_over(Op op, Value& x, const Integers& size, std::optional<double> filling) {
  Sliding sliding = given_sliding(op, size.size());
  if (!auto_pad(op).starts_with("SAME")) return sliding;
  Shape before(x->rank()), after(x->rank());
  for (size_t i = 0; i < size.size(); ++i) {
    const Size& side = x->shape[2 + i];
    const Size total =
        max((ceil_div(side, sliding.stride[i]) - 1) * sliding.stride[i] + extent(size, sliding, i) - side, 0);
    const Size first = auto_pad(op) == "SAME_UPPER" ? floor_div(total, 2) : ceil_div(total, 2);
    if (total.is_constant()) {
      sliding.pad_before[i] = first.constant();
      sliding.pad_after[i] = (total - first).constant();
    } else {
      if (!filling)
        refuse("auto_pad varies with {} at a stride of {}; make that size static", side, sliding.stride[i]);
      before[2 + i] = first;
      after[2 + i] = total - first;
    }
  }
  x = ir::pad(x, before, after, filling.value_or(0));
  return sliding;
}

Integers kernel_of(Op op, const Value& x, const Value& weight) {
  Integers size;
  for (size_t i = 0; i < sides_of(x); ++i)
    size.push_back(with_rank(weight, x->rank())->shape[2 + i].constant());
  if (op.has("kernel_shape") && op.each("kernel_shape", size.size(), 1) != size)
    refuse("kernel_shape is {}, but the weight is {}", op.attribute("kernel_shape").integers(),
           weight->shape);
  return size;
}

Value conv_transpose(Op op) {
  const Integers size = kernel_of(op, op.x(), op[1]), added = op.each("output_padding", size.size(), 0);
  Sliding sliding = given_sliding(op, size.size());
  for (size_t i = 0; i < size.size(); ++i) {
    if (op.has("output_shape") || auto_pad(op).starts_with("SAME")) {
      const Size &side = op.x()->shape[2 + i], spread = side * sliding.stride[i];
      const Size wanted = op.has("output_shape") ? op.each("output_shape", size.size(), 1)[i] : spread;
      const Size total = spread - sliding.stride[i] + extent(size, sliding, i) + added[i] - wanted;
      if (!total.is_constant())
        refuse("output_shape is fixed, but the input's side is {}; make that static", side);
      // What is missing is added at the end.
      sliding.pad_before[i] =
          (std::max<int64_t>(total.constant(), 0) + (auto_pad(op) == "SAME_UPPER" ? 0 : 1)) / 2;
      sliding.pad_after[i] = total.constant() - sliding.pad_before[i];
    }
    sliding.pad_after[i] -= added[i];
  }
  return transposed_convolution(op.x(), op[1], op.optional(2), sliding, op.positive("group", 1));
}

Integers pool_size(Op op) { return op.each("kernel_shape", sides_of(op.x()), 1); }
// The sizes that auto_pad gives do not depend on it.
bool ceil_mode(Op op) { return op.flag("ceil_mode") && auto_pad(op) == "NOTSET"; }

// Places within a channel, as places in all of x.
Value flat_positions(Op op, const Value& within) {
  const Shape& shape = op.x()->shape;
  Term place = within;
  if (op.flag("storage_order")) {
    place = 0;
    Term rest = within;
    for (size_t axis = shape.size(); axis-- > 2; rest = call(Fn::Div, {rest, shape[axis]}))
      place = place * shape[axis] + call(Fn::Fmod, {rest, shape[axis]});
  }
  const Term channel = Term(positions(within, 0)) * shape[1] + positions(within, 1);
  return build(channel * product({shape.begin() + 2, shape.end()}) + place);
}

std::vector<Value> max_pool_of(Op op) {
  Value x = op.x();
  const Integers size = pool_size(op);
  const bool may_pad = is_float(x->dtype) && !op.wants(1);
  const Sliding sliding = sliding_over(op, x, size, may_pad ? std::optional(-kInfinity) : std::nullopt);
  return {max_pool(x, size, sliding, ceil_mode(op)),
          op.wants(1) ? flat_positions(op, max_pool_positions(x, size, sliding, ceil_mode(op))) : nullptr};
}

Value window_sums(Op op, const Term& each) {
  Value x = build(each, ir::computed_as(each.dtype()));
  const Sliding sliding = sliding_over(op, x, pool_size(op), 0.0);
  return average_pool(x, pool_size(op), sliding, ceil_mode(op), true, 1);
}

Value average_pool_of(Op op) {
  Value x = op.x();
  const Integers size = pool_size(op);
  const bool counts_padding = op.flag("count_include_pad");
  const Sliding sliding = sliding_over(op, x, size, 0.0);
  if (sliding.dilation == Integers(size.size(), 1) && (counts_padding || x == op.x()))
    return average_pool(x, size, sliding, ceil_mode(op), counts_padding);

  // Otherwise each window's elements are counted by pooling ones.
  const Value sums = window_sums(op, op.x());
  Shape image = op.x()->shape;
  image[0] = image[1] = 1;
  const Term inside = window_sums(op, ir::full(image, 1.0, sums->dtype));
  if (counts_padding && ceil_mode(op))
    refuse("dilations, ceil_mode and count_include_pad are not supported together");
  return build(sums / (counts_padding ? Term(product({size.begin(), size.end()})) : inside), x->dtype);
}

Value lp_pool(Op op) {
  const auto order = static_cast<double>(op.positive("p", 2));
  return build(power(window_sums(op, power(call(Fn::Abs, {op.x()}), order)), 1 / order), op.x()->dtype);
}

Value max_unpool(Op op) {
  const Integers size = pool_size(op);
  const Sliding sliding = given_sliding(op, size.size());
  Shape shape = op.x()->shape;
  for (size_t i = 0; i < size.size(); ++i)
    shape[2 + i] =
        (shape[2 + i] - 1) * sliding.stride[i] + size[i] - sliding.pad_before[i] - sliding.pad_after[i];
  // ONNX's reference counts the indices in the first of these, and ONNX Runtime in the second.
  if (op.has(2) && op.sizes(2) != shape)
    refuse("the attributes give {} and output_shape is {}, which leaves open what the indices count", shape,
           op.sizes(2));
  const Value zeros = ir::full({product(shape)}, 0.0, op.x()->dtype);
  return ir::reshape(index_put(zeros, {op[1]}, conform(op.x(), op[1]->shape), Merge::Assign), shape);
}

Value columns_to_image(Op op) {
  const Shape image = op.sizes(1);
  const Integers size = op.integers(2);
  if (image.size() != size.size()) refuse("the image {} and the block {} differ in rank", image, size);
  const Sliding sliding = given_sliding(op, size.size());
  const int sides = static_cast<int>(size.size());
  Shape whole{with_rank(op.x(), 3)->shape[0], 0}, block(size.begin(), size.end()), blocks;
  std::vector<Value> indices(2);
  for (int i = 0; i < sides; ++i) {
    whole.push_back(image[i] + sliding.pad_before[i] + sliding.pad_after[i]);
    blocks.push_back(floor_div(whole.back() - extent(size, sliding, i), sliding.stride[i]) + 1);
    indices.push_back(
        build(Term(along(ir::iota(size[i]), i, 2 * sides)) * Size(sliding.dilation[i]) +
              Term(along(ir::iota(blocks[i]), sides + i, 2 * sides)) * Size(sliding.stride[i])));
  }
  block.insert(block.begin(), -1);
  const Value columns = unflatten(unflatten(op.x(), 2, blocks), 1, block);
  whole[1] = columns->shape[1];
  Value y = index_put(ir::full(whole, Size(0), columns->dtype), indices, columns, Merge::Sum);
  for (int i = 0; i < sides; ++i) y = ir::slice(y, 2 + i, sliding.pad_before[i], image[i]);
  return y;
}

}  // namespace

Value convolve(Op op, Value x, const Value& weight, const Value& bias) {
  const Sliding sliding = sliding_over(op, x, kernel_of(op, x, weight), 0.0);
  return convolution(x, weight, bias, sliding, op.positive("group", 1));
}

Table window_rows() {
  return {
      {"Conv", "auto_pad dilations group kernel_shape pads strides",
       [](Op op) { return convolve(op, op.x(), op[1], op.optional(2)); }},
      {"ConvTranspose", "auto_pad dilations group kernel_shape output_padding output_shape pads strides",
       conv_transpose},
      {"MaxPool", "auto_pad ceil_mode dilations kernel_shape pads storage_order strides", max_pool_of},
      {"AveragePool", "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides",
       average_pool_of},
      {"LpPool", "auto_pad ceil_mode dilations kernel_shape p pads strides", lp_pool},
      {"MaxUnpool", "kernel_shape pads strides", max_unpool},
      {"Col2Im", "dilations pads strides", columns_to_image},
  };
}

}  // namespace ingot::importer::onnx
