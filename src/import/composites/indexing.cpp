// Composites that make indices or read by them.
#include "import/composites/indexing.h"

#include <cmath>

namespace ingot::importer {

Value arange(const Size& start, const Size& end, const Size& step, DType dtype) {
  require(!equal(step, 0), formatted("a step {} != 0", step));
  Term values = ir::iota(max(ceil_div(end - start, step), 0));
  if (step != 1) values = values * step;
  return build(start == 0 ? values : values + start, dtype);
}

Value arange(double start, double end, double step, DType dtype) {
  const double length = std::ceil((end - start) / step);
  if (!(length >= 0 && length < 0x1p62)) refuse("there is no range from {} to {} by {}", start, end, step);
  const Term steps = ir::iota(static_cast<int64_t>(length));
  // PyTorch counts by the numbers as they are given, but steps in the result's type.
  if (!is_float(dtype)) return build(steps * as_type(step, DType::I64) + as_type(start, DType::I64), dtype);
  return build(as_type(steps, ir::computed_as(dtype)) * step + start, dtype);
}

Value triangle(const Value& x, const Size& diagonal, bool upper) {
  const Term row = along(ir::iota(size_of(x, -2)), 0, 2), column = ir::iota(size_of(x, -1));
  const Term edge = diagonal == 0 ? row : row + diagonal;
  return build(where(upper ? is_at_most(edge, column) : is_at_most(column, edge), x, Term::boolean(false)));
}

Value checked_indices(const Value& indices, const Size& size, bool wrap_negative) {
  return ir::gather(ir::iota(size), {indices}, wrap_negative);
}

Indexing indexing_of(const Value& x, const std::vector<Value>& indices) {
  std::vector<Value> by_axis;
  for (const Value& each : indices) {
    if (!each || !is_mask(each)) {
      by_axis.push_back(each);
      continue;
    }
    if (each->rank() == 0) refuse("a mask of no dimensions cannot index; give it one, or use where");
    const Value found = nonzero(each);
    for (const int axis : all_axes(each)) {
      if (by_axis.size() < x->shape.size()) require_equal(each->shape[axis], x->shape[by_axis.size()]);
      by_axis.push_back(select(found, 1, axis));
    }
  }
  if (by_axis.size() > x->shape.size()) refuse("{} indices are too many for {}", by_axis.size(), x->shape);
  by_axis.resize(x->rank());
  Indexing indexing;
  Axes others;
  for (const int axis : all_axes(x)) {
    (by_axis[axis] ? indexing.order : others).push_back(axis);
    if (!by_axis[axis]) continue;
    indexing.indices.push_back(by_axis[axis]);
    indexing.shape = common_shape(indexing.shape, by_axis[axis]->shape);
  }
  for (Value& each : indexing.indices) each = broadcast_to(each, indexing.shape);
  // Adjacent indices leave their axes in their own place; others put them first.
  Axes& order = indexing.order;
  if (!order.empty() && order.back() - order.front() + 1 == std::ssize(order)) indexing.place = order.front();
  order.insert(order.end(), others.begin(), others.end());
  return indexing;
}

Value index(const Value& x, const std::vector<Value>& indices) {
  const Indexing indexing = indexing_of(x, indices);
  if (indexing.indices.empty()) return x;
  Value result = ir::gather(ir::permute(x, indexing.order), indexing.indices, true);
  for (int i = 0; i < indexing.place; ++i)
    result = move_axis(result, static_cast<int>(indexing.shape.size()) + i, i);
  return result;
}

Value unfold(const Value& x, int axis, int64_t size, int64_t step, int64_t dilation) {
  if (size < 0 || step < 1) refuse("cannot take windows of {} every {}", size, step);
  axis = axis_of(x, axis);
  const Size last_start = x->shape[axis] - (size - 1) * dilation - 1, count = floor_div(last_start, step) + 1;
  require(at_least(last_start, 0), formatted("{} >= 0 for the window to fit", last_start));
  if (step == size && dilation == 1)
    return move_axis(unflatten(narrow(x, axis, 0, count * size), axis, {count, size}), axis + 1, -1);
  const Value at =
      build(Term(unsqueeze(ir::iota(count), 1)) * Size(step) + Term(ir::iota(size)) * Size(dilation));
  return move_axis(move_axis(ir::gather(move_axis(x, axis, 0), {at}, false), 1, -1), 0, axis);
}

Value diagonal(const Value& x, int64_t offset, int first, int second) {
  if (axis_of(x, first) == axis_of(x, second)) refuse("a diagonal needs two axes, not {} twice", first);
  const int64_t row = std::max<int64_t>(-offset, 0), column = std::max<int64_t>(offset, 0);
  const Size length = max(min(size_of(x, first) - row, size_of(x, second) - column), 0);
  Axes order = all_axes(x);
  std::erase_if(order, [&](int axis) { return axis == axis_of(x, first) || axis == axis_of(x, second); });
  order.insert(order.begin(), {first, second});
  const Term at = ir::iota(length);
  return move_axis(
      ir::gather(ir::permute(x, order), {build(at + Size(row)), build(at + Size(column))}, false), 0, -1);
}

Value gather_elements(Value x, int axis, const Value& indices, bool wrap_negative) {
  if (x->rank() != indices->rank()) refuse("cannot gather from {} by {}", x->shape, indices->shape);
  std::vector<Value> all;
  for (int i = 0; i < x->rank(); ++i) {
    if (i != axis_of(x, axis)) x = narrow(x, i, 0, indices->shape[i]);
    all.push_back(i == axis_of(x, axis) ? indices : positions(indices, i));
  }
  return ir::gather(x, all, wrap_negative);
}

Value one_hot(const Value& classes, const Size& count) {
  if (count == -1) refuse("the number of classes depends on the data; pass num_classes");
  return build(is_equal(unsqueeze(checked_indices(classes, count, false), -1), ir::iota(count)), DType::I64);
}

Value resize_nearest(const Value& x, int axis, const Size& size, std::optional<double> scale, bool centred,
                     bool copies_same_size) {
  const Size& source = size_of(x, axis);
  if (copies_same_size && size == source) return x;
  if (const auto factor = exact_div(size, source);
      factor && factor->is_constant() && (!scale || *scale == static_cast<double>(factor->constant()))) {
    return repeat_each(x, axis, *factor);
  }
  // PyTorch finds the source in fp32, and its rounding decides between neighbours.
  const Term target = as_type(ir::iota(size), DType::F32);
  const Term ratio = scale ? Term(1 / *scale) : Term(source) / Term(size);
  Term nearest = as_type((centred ? target + 0.5 : target) * ratio, DType::I64);
  if (copies_same_size && scale && !equal(size, source).never())
    nearest = where(is_equal(size, source), ir::iota(size), nearest);
  return index_select(x, axis, build(minimum(nearest, source - 1)));
}

}  // namespace ingot::importer
