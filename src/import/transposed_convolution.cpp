// The outputs of a transposed convolution that lie alike within their stride use the same taps. So it is one
// ordinary convolution with a set of channels for each such phase, whose result is then interleaved. No
// multiplication is spent on zeros between the pixels.
#include <algorithm>

#include "import/composites.h"

namespace ingot::importer {
namespace {

// With `gap` zeros between neighbours along the axis.
Value spread(const Value& x, int axis, int64_t gap) {
  Shape after(x->rank() + 1, 0);
  after[axis + 1] = gap;
  const Value padded =
      flatten(ir::pad(unsqueeze(x, axis + 1), Shape(after.size(), 0), after), axis, axis + 1);
  return ir::slice(padded, axis, 0, padded->shape[axis] - gap);
}

}  // namespace

Value transposed_convolution(const Value& x, const Value& weight, const Value& bias, const Sliding& sliding,
                             int64_t groups) {
  const int sides = static_cast<int>(sliding.stride.size());
  if (x->rank() == sides + 1)
    return squeeze(transposed_convolution(unsqueeze(x, 0), weight, bias, sliding, groups), {0});
  if (x->rank() != sides + 2 || weight->rank() != sides + 2 || groups < 1 ||
      !divisible(weight->shape[0], groups))
    refuse("a weight of {} in {} groups does not fit an input of {}", weight->shape, groups, x->shape);

  Sliding inner{Integers(sides, 1), Integers(sides, 1), Integers(sides), Integers(sides)};
  Value filter = weight;
  Shape starts(sides), lengths(sides), phases(sliding.stride.begin(), sliding.stride.end());
  for (int side = sides - 1; side >= 0; --side) {
    const int axis = 2 + side;
    const int64_t stride = sliding.stride[side], before = sliding.pad_before[side],
                  after = sliding.pad_after[side];
    if (std::min(stride, sliding.dilation[side]) < 1) refuse("strides and dilations must be positive");
    const int64_t extent = (weight->shape[axis].constant() - 1) * sliding.dilation[side] + 1;
    if (stride == 1) {
      inner.dilation[side] = sliding.dilation[side];
    } else {
      Shape zeros(filter->rank(), 0), rest = zeros;
      rest[axis] = round_up(extent, stride) - extent;
      filter = ir::pad(spread(filter, axis, sliding.dilation[side] - 1), zeros, rest);
    }
    filter = flip(unflatten(filter, axis, {-1, stride}), {axis});
    const int64_t reach = (extent - 1) / stride;
    inner.pad_before[side] = std::max<int64_t>(reach - floor_div(before, stride).constant(), 0);
    inner.pad_after[side] = std::max<int64_t>(floor_div(extent - after - 1, stride).constant(), 0);
    starts[side] = before - (reach - inner.pad_before[side]) * stride;
    lengths[side] = (x->shape[axis] - 1) * stride + extent - before - after;
  }

  // [group, in, out, (tap, phase)...] becomes [(group, phases..., out), in, taps...].
  filter = unflatten(filter, 0, {groups, -1});
  Axes order{0};
  for (int side = 0; side < sides; ++side) order.push_back(4 + 2 * side);
  order.insert(order.end(), {2, 1});
  for (int side = 0; side < sides; ++side) order.push_back(3 + 2 * side);
  const Size& out = weight->shape[1];
  const Value repeated = bias ? flatten(expand(ir::reshape(conform(bias, {out * groups}), {groups, 1, out}),
                                               {groups, product(phases), out}),
                                        0, -1)
                              : nullptr;
  Value y = move_axis(
      convolution(x, flatten(ir::permute(filter, order), 0, sides + 1), repeated, inner, groups), 1, -1);

  // [batch, sides..., group, phases..., out] becomes [batch, (side, phase)..., (group, out)].
  phases.insert(phases.begin(), groups);
  phases.push_back(out);
  Shape shape{y->shape[0]};
  order = {0};
  for (int side = 0; side < sides; ++side) {
    order.insert(order.end(), {1 + side, 2 + sides + side});
    shape.push_back(y->shape[1 + side] * sliding.stride[side]);
  }
  order.insert(order.end(), {1 + sides, 2 + 2 * sides});
  shape.push_back(out * groups);
  y = ir::reshape(ir::permute(unflatten(y, -1, phases), order), shape);
  for (int side = 0; side < sides; ++side) y = narrow(y, 1 + side, starts[side], lengths[side]);
  return move_axis(y, -1, 1);
}

}  // namespace ingot::importer
