// Composites that make indices or read by them.
#include <cmath>

#include "import/composites.h"

namespace ingot::importer {

Value positions(const Value& x, int axis) { return along(ir::iota(size_of(x, axis)), axis, x->rank()); }

Value arange(const Size& start, const Size& end, const Size& step, DType dtype) {
  require(!equal(step, 0), formatted("a step {} != 0", step));
  Term values = ir::iota(max(ceil_div(end - start, step), 0));
  if (step != 1) values = values * step;
  return build(start == 0 ? values : values + start, dtype);
}

Value arange(double start, double end, double step, DType dtype) {
  const double length = std::ceil((end - start) / step);
  if (!(length >= 0 && length < 0x1p62)) refuse("there is no range from {} to {} by {}", start, end, step);
  const Term steps =
      as_type(ir::iota(static_cast<int64_t>(length)), dtype == DType::F64 ? dtype : DType::F32);
  return build(steps * step + start, dtype);
}

Value triangle(const Value& x, const Size& diagonal, bool upper) {
  const Term row = along(ir::iota(size_of(x, -2)), 0, 2), column = ir::iota(size_of(x, -1));
  const Term edge = diagonal == 0 ? row : row + diagonal;
  return build(where(upper ? is_at_most(edge, column) : is_at_most(column, edge), x, Term::boolean(false)));
}

Value index(const Value& x, const std::vector<Value>& indices) {
  if (indices.size() > x->shape.size()) refuse("{} indices are too many for {}", indices.size(), x->shape);
  Axes order, others;
  std::vector<Value> given;
  Shape shape;
  for (int axis = 0; axis < x->rank(); ++axis) {
    const Value each = axis < std::ssize(indices) ? indices[axis] : nullptr;
    (each ? order : others).push_back(axis);
    if (!each) continue;
    if (each->dtype == DType::Bool || each->dtype == DType::U8) {
      refuse("indexing by a mask gives a size that depends on the data; use where or masked_fill instead");
    }
    given.push_back(each);
    shape = common_shape(shape, each->shape);
  }
  if (given.empty()) return x;
  for (Value& each : given) each = broadcast_to(each, shape);
  const int first = order.front();
  const bool adjacent = order.back() - first + 1 == std::ssize(order);
  order.insert(order.end(), others.begin(), others.end());
  Value result = ir::gather(ir::permute(x, order), given, true);
  // Adjacent indices leave their axes in their own place; others put them first.
  for (int i = 0; adjacent && i < first; ++i)
    result = move_axis(result, static_cast<int>(shape.size()) + i, i);
  return result;
}

Value index_select(const Value& x, int axis, const Value& indices) {
  return move_axis(ir::gather(move_axis(x, axis, 0), {flatten(indices, 0, -1)}, false), 0, axis);
}

Value gather_elements(Value x, int axis, const Value& indices) {
  if (x->rank() != indices->rank()) refuse("cannot gather from {} by {}", x->shape, indices->shape);
  std::vector<Value> all;
  for (int i = 0; i < x->rank(); ++i) {
    if (i != axis_of(x, axis)) x = narrow(x, i, 0, indices->shape[i]);
    all.push_back(i == axis_of(x, axis) ? indices : positions(indices, i));
  }
  return ir::gather(x, all, false);
}

Value one_hot(const Value& classes, const Size& count) {
  if (count == -1) refuse("the number of classes depends on the data; pass num_classes");
  // The gather changes no value, but reports a class that is out of range.
  const Value checked = ir::gather(ir::iota(count), {classes}, false);
  Shape column = classes->shape;
  column.emplace_back(1);
  return build(is_equal(ir::reshape(checked, column), ir::iota(count)), DType::I64);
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
