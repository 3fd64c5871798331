// Convolution and pooling. The primitives work channels last; passes cancel the permutations between layers.
#include <algorithm>

#include "import/composites/composites.h"

namespace ingot::importer {
namespace {

using Pair = std::array<int64_t, 2>;

// One side is taken as the width of an image of one row.
Pair as_pair(const Integers& values, int64_t neutral) {
  return {values.size() == 2 ? values[0] : neutral, values.back()};
}

ir::Window as_window(const Sliding& sliding) {
  return {as_pair(sliding.stride, 1), as_pair(sliding.dilation, 1), as_pair(sliding.pad_before, 0),
          as_pair(sliding.pad_after, 0)};
}

Value to_nhwc(const Value& x, int sides) {
  if (sides != 1 && sides != 2)
    refuse("windows over {} dimensions are not supported, only over 1 to 3", sides);
  if (x->rank() != sides + 1 && x->rank() != sides + 2) {
    refuse("expected [batch, channels] and {} more dimensions, not {}", sides, x->shape);
  }
  const Value batched = x->rank() == sides + 1 ? unsqueeze(x, 0) : x;
  return ir::permute(sides == 1 ? unsqueeze(batched, 2) : batched, {0, 2, 3, 1});
}

void require_fit(const Size& side) {
  require(at_least(side, 1), formatted("{} >= 1 for the window to fit", side));
}

// y in the layout that x has.
Value from_nhwc(const Value& y, const Value& x, int sides) {
  for (const Size& side : {y->shape[1], y->shape[2]}) require_fit(side);
  Axes added;
  if (x->rank() == sides + 1) added.push_back(0);
  if (sides == 1) added.push_back(2);
  return squeeze(ir::permute(y, {0, 3, 1, 2}), added);
}

// Rounding the number of windows up is more padding at the end, short of a window that starts in it.
ir::Window rounded_up(ir::Window window, const Pair& size) {
  for (int i = 0; i < 2; ++i) {
    window.pad_after[i] =
        std::min(window.pad_after[i] + window.stride[i] - 1, (size[i] - 1) * window.dilation[i]);
  }
  return window;
}

// How much of each window lies between `low` and `high`, along one side of the pooled image.
Term overlap(const Value& pooled, int side, int64_t size, const ir::Window& window, const Size& low,
             const Size& high) {
  const Size last = (pooled->shape[1 + side] - 1) * window.stride[side] - window.pad_before[side];
  if ((at_most(low, -window.pad_before[side]) & at_most(last + size, high)).always()) return Size(size);
  const Term start =
      Term(positions(pooled, 1 + side)) * Size(window.stride[side]) - Size(window.pad_before[side]);
  return build(minimum(start + Size(size), high) - maximum(start, low));
}

// Bins may overlap and differ in length, so each has the taps of the longest, and leaves some out.
Value reduce_bins(Reduction kind, const Value& x, int axis, const Size& count) {
  const Size& size = x->shape[axis];
  if (count == size) return x;
  if (count == 1) return reduce_over(kind, x, {axis}, true);
  require(at_least(size, 1), formatted("{} >= 1 to pool it", size));
  const Term bin = unsqueeze(ir::iota(count), 1), start = call(Fn::Div, {bin * size, count});
  const Term end = call(Fn::Div, {(bin + 1) * size + (count - 1), count});
  const Term at = start + ir::iota(ceil_div(size, max(count, 1)) + 1);
  const Value data = move_axis(x, axis, 0);
  if (kind == Reduction::Max)
    return move_axis(reduce_over(kind, ir::gather(data, {build(minimum(at, end - 1))}, false), {1}, false), 0,
                     axis);
  return move_axis(
      ir::blend(data, build(1 / as_type(end - start, x->dtype)), {build(where(is_less(at, end), at, -1))}, 1),
      0, axis);
}

Sliding without_depth(Sliding sliding) {
  for (Integers* values : {&sliding.stride, &sliding.dilation, &sliding.pad_before, &sliding.pad_after})
    values->erase(values->begin());
  return sliding;
}

// Runs `layer` on each plane of [batch, channels, depth, height, width].
Value by_plane(const Value& x, const std::function<Value(const Value&)>& layer) {
  const Value planes = layer(move_axis(flatten(move_axis(x, 1, -1), 0, 1), -1, 1));
  return move_axis(unflatten(move_axis(planes, 1, -1), 0, {x->shape[0], x->shape[2]}), -1, 1);
}

// A pooling over three sides is one over each plane, and then one over images of [depth, pixels].
Value pool_volume(const Value& x, const std::function<Value(const Value&, bool of_depth)>& layer) {
  if (x->rank() == 4) return squeeze(pool_volume(unsqueeze(x, 0), layer), {0});
  if (x->rank() != 5) refuse("expected [batch, channels] and 3 more dimensions, not {}", x->shape);
  const Value planes = by_plane(x, [&](const Value& plane) { return layer(plane, false); });
  const Value pooled = layer(move_axis(flatten(move_axis(planes, 1, -1), 2, 3), -1, 1), true);
  return move_axis(unflatten(move_axis(pooled, 1, -1), 2, {planes->shape[3], planes->shape[4]}), -1, 1);
}

// The window of either step of `pool_volume`.
std::pair<Integers, Sliding> part_of(const Integers& size, const Sliding& sliding, bool of_depth) {
  if (!of_depth) return {{size[1], size[2]}, without_depth(sliding)};
  return {{size[0], 1},
          {{sliding.stride[0], 1},
           {sliding.dilation[0], 1},
           {sliding.pad_before[0], 0},
           {sliding.pad_after[0], 0}}};
}

// Channels last, or null.
Value convolve_whole(const Value& x, const Value& weight, const Sliding& sliding, int64_t groups) {
  if (groups != 1 || weight->shape[2] == 1) return nullptr;
  ir::op::Convolution op{as_window(without_depth(sliding))};
  for (const Integers* values : {&sliding.stride, &sliding.dilation, &sliding.pad_before, &sliding.pad_after})
    op.depth.push_back(static_cast<int>(std::clamp<int64_t>(values->front(), -1, INT32_MAX)));
  const Value volume = conform(move_axis(x, 1, -1), 4, weight->shape[1]), filter = move_axis(weight, 1, -1);
  return ir::suits_volume(op, *volume, filter->shape)
             ? ir::convolution(volume, filter, op.window, 1, op.depth)
             : nullptr;
}

// Otherwise the taps along the depth join the channels of their group, which leaves a convolution of each
// plane.
Value convolve_volume(const Value& x, const Value& weight, const Value& bias, const Sliding& sliding,
                      int64_t groups) {
  if (x->rank() == 4) return squeeze(convolve_volume(unsqueeze(x, 0), weight, bias, sliding, groups), {0});
  if (x->rank() != 5 || weight->rank() != 5 || equal(x->shape[1], weight->shape[1] * groups).never())
    refuse("a weight of {} in {} groups does not fit an input of {}", weight->shape, groups, x->shape);
  if (const Value whole = convolve_whole(x, weight, sliding, groups)) {
    for (int side = 1; side <= 3; ++side) require_fit(whole->shape[side]);
    return move_axis(bias ? build(Term(whole) + conform(bias, {weight->shape[0]}), whole->dtype) : whole, -1,
                     1);
  }
  const Value deep =
      ir::pad(move_axis(x, 1, -1), {0, sliding.pad_before[0], 0, 0, 0}, {0, sliding.pad_after[0], 0, 0, 0});
  const Value taps = unfold(deep, 1, weight->shape[2].constant(), sliding.stride[0], sliding.dilation[0]);
  const Value stacked = flatten(transpose(unflatten(taps, 4, {groups, weight->shape[1]}), -1, -2), 4, -1);
  const Value filter = flatten(transpose(weight, 1, 2), 1, 2);
  return by_plane(move_axis(stacked, -1, 1), [&](const Value& plane) {
    return convolution(plane, filter, bias, without_depth(sliding), groups);
  });
}

}  // namespace

Value convolution(const Value& x, const Value& weight, const Value& bias, const Sliding& sliding,
                  int64_t groups) {
  const int sides = static_cast<int>(sliding.stride.size());
  if (sides == 3) return convolve_volume(x, weight, bias, sliding, groups);
  const Value image = to_nhwc(x, sides), filter = to_nhwc(weight, sides);
  const Size channels = filter->shape[3] * groups;
  if (equal(image->shape[3], channels).never()) {
    refuse("a weight of {} in {} groups needs {} channels, but the input is {}", weight->shape, groups,
           channels, x->shape);
  }
  Value y = ir::convolution(conform(image, 3, channels), filter, as_window(sliding), groups);
  if (bias) y = build(Term(y) + conform(bias, {filter->shape[0]}), y->dtype);
  return from_nhwc(y, x, sides);
}

Value max_pool(const Value& x, const Integers& size, const Sliding& sliding, bool ceil_mode) {
  const int sides = static_cast<int>(size.size());
  if (sides == 3) {
    return pool_volume(x, [&](const Value& part, bool of_depth) {
      const auto [extent, window] = part_of(size, sliding, of_depth);
      return max_pool(part, extent, window, ceil_mode);
    });
  }
  const Value image = to_nhwc(x, sides);
  const Pair extent = as_pair(size, 1);
  const ir::Window window = as_window(sliding);
  return from_nhwc(ir::pool(Reduction::Max, image, extent, ceil_mode ? rounded_up(window, extent) : window),
                   x, sides);
}

Value max_pool_positions(const Value& x, const Integers& size, const Sliding& sliding, bool ceil_mode) {
  const int sides = static_cast<int>(size.size()), leading = x->rank() - sides, rank = x->rank() + sides;
  const Value peaks = max_pool(x, size, sliding, ceil_mode);
  std::vector<Value> indices(leading);
  Term flat = 0, inside = Term::boolean(true);
  for (int side = 0; side < sides; ++side) {
    const Size& length = x->shape[leading + side];
    const Term at = Term(along(ir::iota(peaks->shape[leading + side]), leading + side, rank)) *
                        Size(sliding.stride[side]) +
                    Term(along(ir::iota(size[side]), x->rank() + side, rank)) * Size(sliding.dilation[side]) -
                    Size(sliding.pad_before[side]);
    const Value clamped = build(minimum(maximum(at, 0), length - 1));
    indices.push_back(ir::reshape(clamped, {clamped->shape.begin() + leading, clamped->shape.end()}));
    inside = call(Fn::And, {inside, is_equal(at, clamped)});
    flat = flat * length + at;
  }
  Shape shape = peaks->shape;
  shape.resize(rank, 1);
  // As in PyTorch: the first of equal maxima, but the last NaN.
  const Value values = index(x, indices);
  const Term rank_of = where(is_unequal(values, values), -1 - flat,
                             where(is_equal(values, ir::reshape(peaks, shape)), flat, Size(INT64_MAX)));
  const Axes all = all_axes(values);
  const Term best = reduce_over(Reduction::Min, build(where(inside, rank_of, Size(INT64_MAX))),
                                {all.begin() + x->rank(), all.end()}, false);
  return build(where(is_less(best, 0), -1 - best, best));
}

Value average_pool(const Value& x, const Integers& size, const Sliding& sliding, bool ceil_mode,
                   bool count_padding, std::optional<int64_t> divisor) {
  const int sides = static_cast<int>(size.size());
  if (!is_float(x->dtype)) refuse("average pooling needs floats, not {}; cast its input", x->dtype);
  if (sides == 3) {
    const auto layer = [&](const Value& part, bool of_depth) {
      const auto [extent, window] = part_of(size, sliding, of_depth);
      return average_pool(part, extent, window, ceil_mode, count_padding, divisor && of_depth ? 1 : divisor);
    };
    return ir::cast(pool_volume(ir::cast(x, ir::computed_as(x->dtype)), layer), x->dtype);
  }
  const Value image = to_nhwc(x, sides);
  const Pair extent = as_pair(size, 1);
  const ir::Window window = as_window(sliding);
  const Value sum =
      stored_as(ir::pool(Reduction::Sum, image, extent, ceil_mode ? rounded_up(window, extent) : window),
                ir::computed_as(x->dtype));
  const auto counted = [&](int side) {
    const int64_t before = count_padding ? window.pad_before[side] : 0;
    const int64_t after = count_padding ? window.pad_after[side] : 0;
    return overlap(sum, side, extent[side], window, -before, image->shape[1 + side] + after);
  };
  const bool all_whole =
      !ceil_mode && (count_padding || window == ir::Window{window.stride, window.dilation});
  if (!divisor && all_whole) divisor = extent[0] * extent[1];
  const Term count = divisor ? Term(Size(*divisor)) : counted(0) * counted(1);
  return from_nhwc(build(sum / count, x->dtype), x, sides);
}

Value adaptive_pool(Reduction kind, const Value& x, const Shape& sides) {
  const int count = static_cast<int>(sides.size());
  if (count == 3) {
    const auto layer = [&](const Value& part, bool of_depth) {
      return adaptive_pool(kind, part,
                           of_depth ? Shape{sides[0], part->shape[3]} : Shape{sides[1], sides[2]});
    };
    return ir::cast(pool_volume(ir::cast(x, ir::computed_as(x->dtype)), layer), x->dtype);
  }
  const Value image = to_nhwc(x, count);
  if (product(sides) == 1) return from_nhwc(reduce_over(kind, image, {1, 2}, true), x, count);
  Integers size;
  for (int i = 0; i < count; ++i) {
    const auto ratio = exact_div(size_of(x, i - count), sides[i]);
    if (ratio && ratio->is_constant()) size.push_back(ratio->constant());
  }
  if (size == Integers(count, 1)) return x;
  if (std::ssize(size) == count) {
    const Sliding tiles{size, Integers(count, 1), Integers(count, 0), Integers(count, 0)};
    return kind == Reduction::Max ? max_pool(x, size, tiles, false)
                                  : average_pool(x, size, tiles, false, true);
  }
  const Value rows =
      reduce_bins(kind, ir::cast(image, ir::computed_as(x->dtype)), 1, count == 2 ? sides[0] : 1);
  return from_nhwc(ir::cast(reduce_bins(kind, rows, 2, sides.back()), x->dtype), x, count);
}

}  // namespace ingot::importer
