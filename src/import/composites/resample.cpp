// Resizing and sampling. Each side gives a few taps, and one weighted gather sums over their combinations.
#include <algorithm>
#include <cmath>
#include <map>

#include "import/composites/composites.h"

namespace ingot::importer {
namespace {

using Kind = Filter::Kind;

constexpr int64_t kFewElements = 1 << 20;

// Of one side. The last axis counts them.
struct Taps {
  Value indices, weights;
};

int support_of(Kind kind) { return kind == Kind::Cubic ? 2 : 1; }

Term weight_at(const Term& offset, const Filter& filter) {
  const Term d = call(Fn::Abs, {offset});
  if (filter.kind == Kind::Linear) return maximum(1 - d, 0);
  const double a = filter.sharpness;
  return where(is_at_most(d, 1), (d * (a + 2) - (a + 3)) * d * d + 1,
               where(is_less(d, 2), (((d - 5) * d + 8) * d - 4) * a, 0));
}

Term clamped(const Term& at, const Size& size) { return minimum(maximum(at, 0), size - 1); }

DType float_type(const Value& x) {
  if (!is_float(x->dtype)) refuse("interpolation needs floats, not {}; cast its input", x->dtype);
  return ir::computed_as(x->dtype);
}

Taps taps_of(const Resampled& side, const Size& size, const Filter& filter, DType dtype) {
  const int support = support_of(filter.kind);
  const Term centre = unsqueeze(ir::cast(side.centres, dtype), 1), stretch = side.stretch.value_or(1);
  Term first = call(Fn::Floor, {centre}) - (support - 1);
  int64_t count = int64_t{2} * support;
  if (side.stretch) {
    first = call(Fn::Floor, {centre - stretch * support}) + 1;
    count = static_cast<int64_t>(std::ceil(2 * support * side.most_stretch)) + 1;
  }
  if (filter.excludes_outside) {
    first = maximum(first, 0);
    count = std::clamp<int64_t>(size.max(), 1, count);
  }
  const Term at = first + as_type(ir::iota(count), dtype);
  Term weight = weight_at((at - centre) / stretch, filter), index = clamped(at, size);
  if (filter.excludes_outside) weight = where(is_less(at, size), weight, 0);
  if (side.stretch || filter.excludes_outside) {
    index = where(is_equal(weight, 0), -1, index);
    const Value plain = build(weight, dtype);
    weight = Term(plain) / ir::reduce(Reduction::Sum, plain, {1});
  }
  return {build(index, DType::I32), build(weight, dtype)};
}

// `x` is channels last, and the sides ascend.
Value blend_sides(const Value& x, const Axes& sides, const std::vector<Taps>& taps) {
  const int outer = sides.back() + 1, count = static_cast<int>(sides.size());
  std::vector<Value> indices;
  for (int axis = 0; axis < outer; ++axis)
    indices.push_back(along(ir::iota(x->shape[axis]), axis, outer + count));
  Term weights = 1;
  for (int i = 0; i < count; ++i) {
    Shape shape(outer + count, 1);
    shape[sides[i]] = taps[i].indices->shape[0];
    shape[outer + i] = taps[i].indices->shape[1];
    indices[sides[i]] = ir::reshape(taps[i].indices, shape);
    weights = weights * ir::reshape(taps[i].weights, shape);
  }
  return ir::blend(x, build(weights), indices, count);
}

// Folds a coordinate into the image, whose mirrors are at its outer pixels' centres or edges.
Term reflected(const Term& at, const Size& size, bool at_centres, DType dtype) {
  const double low = at_centres ? 0 : -0.5;
  const Term span = as_type(at_centres ? size - 1 : size, dtype);
  const Term phase = call(Fn::Fmod, {call(Fn::Abs, {at - low}), span * 2});
  return where(is_equal(span, 0), 0, where(is_less(phase, span), phase, span * 2 - phase) + low);
}

}  // namespace

Value resample(const Value& x, const std::vector<Resampled>& axes, const Filter& filter) {
  if (axes.empty()) return x;
  const DType dtype = float_type(x);
  const auto is_channels = [&](const Resampled& side) { return axis_of(x, side.axis) == 1; };
  Shape shape = x->shape;
  for (const Resampled& side : axes) shape[axis_of(x, side.axis)] = side.centres->shape[0];
  // A thread's lanes share their taps, so they run along the channels. Where those make no vector, they run
  // along the rows instead, which takes a launch for each side.
  const bool by_rows = x->rank() > 3 && axes.size() > 1 && !divisible(x->shape[1], 4) &&
                       std::max(product(shape).max(), product(x->shape).max()) > kFewElements;
  const bool moves_channels = x->rank() > 2 && !by_rows && std::ranges::none_of(axes, is_channels);
  std::map<int, const Resampled*> ordered;
  for (const Resampled& side : axes) ordered[axis_of(x, side.axis)] = &side;

  Axes sides;
  std::vector<Taps> taps;
  Size combinations = 1;
  for (const auto& [axis, side] : ordered) {
    require(at_least(x->shape[axis], 1), formatted("{} >= 1 to interpolate", x->shape[axis]));
    sides.push_back(moves_channels && axis > 1 ? axis - 1 : axis);
    taps.push_back(taps_of(*side, x->shape[axis], filter, dtype));
    combinations = combinations * taps.back().indices->shape[1];
  }
  constexpr int64_t kMostTapsAtOnce = 16;
  Value y = moves_channels ? move_axis(x, 1, -1) : x;
  // The last side has no lanes, so it goes where the tensor is smallest.
  if (by_rows && shape.back().max() > x->shape.back().max())
    std::ranges::reverse(sides), std::ranges::reverse(taps);
  if (!by_rows && combinations.constant() <= kMostTapsAtOnce) {
    y = blend_sides(y, sides, taps);
  } else {
    for (size_t i = 0; i < sides.size(); ++i)
      y = stored_as(blend_sides(y, {sides[i]}, {taps[i]}), i + 1 < sides.size() ? dtype : x->dtype);
  }
  return moves_channels ? move_axis(y, -1, 1) : y;
}

Value grid_sample(const Value& x, const Value& grid, Kind kind, Outside outside, bool align_corners) {
  const int count = x->rank() - 2;
  if (count < 1 || grid->rank() != x->rank() || grid->shape.back() != count)
    refuse("a grid of {} cannot sample {}", grid->shape, x->shape);
  const DType dtype = float_type(x);
  const int rank = 1 + 2 * count;
  Shape points = conform(grid, 0, x->shape[0])->shape;
  points.back() = 1;
  points.resize(rank, 1);

  std::vector<Value> indices{along(ir::iota(x->shape[0]), 0, rank)};
  Term weights = 1.0;
  for (int side = 0; side < count; ++side) {
    const Size& size = x->shape[2 + side];
    const auto brought_inside = [&](const Term& at) {
      if (outside == Outside::Zeros) return at;
      const Term inside = outside == Outside::Reflection ? reflected(at, size, align_corners, dtype) : at;
      return clamped(where(is_less(0, inside), inside, 0), size);  // NaN reads the first pixel
    };
    const Term unit =
        as_type(ir::reshape(conform(select(grid, -1, count - 1 - side), 0, x->shape[0]), points), dtype) + 1;
    Term centre = align_corners ? unit / 2 * (size - 1) : (unit * size - 1) / 2;
    // The cubic filter brings each tap inside, and the others the point itself.
    if (kind != Kind::Cubic) centre = brought_inside(centre);
    Term at = call(Fn::Round, {centre});
    if (kind != Kind::Nearest) {
      const int support = support_of(kind);
      at = call(Fn::Floor, {centre}) - (support - 1) +
           as_type(along(ir::iota(int64_t{2} * support), 1 + count + side, rank), dtype);
      weights = weights * weight_at(at - centre, {kind});
    }
    if (kind == Kind::Cubic) at = brought_inside(at);
    indices.push_back(
        build(where(call(Fn::And, {is_at_most(0, at), is_less(at, size)}), at, -1), DType::I32));
  }
  return move_axis(ir::blend(move_axis(x, 1, -1), build(weights, dtype), indices, count), -1, 1);
}

}  // namespace ingot::importer
