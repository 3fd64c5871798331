// Convolution and pooling. The primitives work channels last; passes cancel the permutations between layers.
#include <algorithm>

#include "import/composites.h"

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
    refuse("windows over {} dimensions are not supported yet, only 1 and 2", sides);
  if (x->rank() != sides + 1 && x->rank() != sides + 2) {
    refuse("expected [batch, channels] and {} more dimensions, not {}", sides, x->shape);
  }
  const Value batched = x->rank() == sides + 1 ? unsqueeze(x, 0) : x;
  return ir::permute(sides == 1 ? unsqueeze(batched, 2) : batched, {0, 2, 3, 1});
}

// y in the layout that x has.
Value from_nhwc(const Value& y, const Value& x, int sides) {
  for (const Size& side : {y->shape[1], y->shape[2]}) {
    require(at_least(side, 1), formatted("{} >= 1 for the window to fit", side));
  }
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

// Bins may overlap and differ in length, so each is reduced by itself.
Value reduce_bins(Reduction kind, const Value& x, int axis, const Size& count) {
  const Size& size = x->shape[axis];
  if (count == size) return x;
  if (!count.is_constant()) refuse("cannot pool {} to a dynamic size, {}", size, count);
  std::vector<Value> bins;
  for (int64_t i = 0; i < count.constant(); ++i) {
    const Size start = floor_div(size * i, count), end = ceil_div(size * (i + 1), count);
    bins.push_back(reduce_over(kind, ir::slice(x, axis, start, end - start), {axis}, true));
  }
  return ir::concat(bins, axis);
}

}  // namespace

Value convolution(const Value& x, const Value& weight, const Value& bias, const Sliding& sliding,
                  int64_t groups) {
  const int sides = static_cast<int>(sliding.stride.size());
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
  const Value image = to_nhwc(x, sides);
  const Pair extent = as_pair(size, 1);
  const ir::Window window = as_window(sliding);
  return from_nhwc(ir::pool(Reduction::Max, image, extent, ceil_mode ? rounded_up(window, extent) : window),
                   x, sides);
}

Value average_pool(const Value& x, const Integers& size, const Sliding& sliding, bool ceil_mode,
                   bool count_padding, std::optional<int64_t> divisor) {
  const int sides = static_cast<int>(size.size());
  const Value image = to_nhwc(x, sides);
  if (!is_float(x->dtype)) refuse("average pooling needs floats, not {}; cast its input", x->dtype);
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
  return from_nhwc(build(sum / (divisor ? Term(Size(*divisor)) : counted(0) * counted(1)), x->dtype), x,
                   sides);
}

Value adaptive_pool(Reduction kind, const Value& x, const Shape& sides) {
  const int count = static_cast<int>(sides.size());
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
