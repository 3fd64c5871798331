// Composites that are views.
#include <algorithm>
#include <numeric>

#include "import/composites/composites.h"

namespace ingot::importer {
namespace {

// `shape`, with its -1 replaced, so that it holds as many elements as `source`.
Shape fill_in(Shape shape, const Shape& source) {
  const Size elements = product(source);
  const Shape given = shape;
  if (const auto open = std::find(shape.begin(), shape.end(), Size(-1)); open != shape.end()) {
    *open = 1;
    const Size others = product(shape);
    if (others.max() <= 0) refuse("cannot reshape {} to {}: the -1 is undetermined", source, given);
    *open = floor_div(elements, others);
  }
  if (equal(elements, product(shape)).never()) refuse("cannot reshape {} to {}", source, given);
  require_equal(elements, product(shape));
  return shape;
}

// An index that may count from the end. If its sign varies, only the positive meaning is compiled.
Size from_start(const Size& index, const Size& size) {
  if (index.max() < 0) return index + size;
  if (index.max() == 0 && !index.is_constant()) {
    require(at_most(index, -1), formatted("{} < 0", index));
    return index + size;
  }
  require(at_least(index, 0), formatted("{} >= 0", index));
  return index;
}

// Adding a bound such as INT64_MAX to a size would overflow.
Size clamped(const Size& index, const Size& size) {
  if (index.min() >= size.max()) return size;
  if (index.max() < -size.max()) return 0;
  return index.max() < 0 ? max(index + size, 0) : min(max(from_start(index, size), 0), size);
}

}  // namespace

int axis_of(const Value& x, int64_t axis) { return ir::resolve_axis(axis, x->rank()); }
const Size& size_of(const Value& x, int64_t axis) { return x->shape[axis_of(x, axis)]; }

Axes axes_from(int first, int end) {
  Axes axes(std::max(end - first, 0));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Shape not_negative(Shape sizes) {
  for (const Size& size : sizes) require(at_least(size, 0), formatted("a size {} >= 0", size));
  return sizes;
}

Value reshape_to(const Value& x, Shape shape) { return ir::reshape(x, fill_in(std::move(shape), x->shape)); }

Value flatten(const Value& x, int first, int last) {
  if (x->rank() == 0) return ir::reshape(x, {1});
  if (axis_of(x, first) > axis_of(x, last)) refuse("cannot flatten axes {} to {}", first, last);
  Shape shape = x->shape;
  const auto begin = shape.begin() + axis_of(x, first), end = shape.begin() + axis_of(x, last) + 1;
  *begin = product({begin, end});
  shape.erase(begin + 1, end);
  return ir::reshape(x, shape);
}

Value unflatten(const Value& x, int axis, const Shape& sizes) {
  const Shape parts = fill_in(sizes, {size_of(x, axis)});
  Shape shape = x->shape;
  shape.insert(shape.erase(shape.begin() + axis_of(x, axis)), parts.begin(), parts.end());
  return ir::reshape(x, shape);
}

Value unsqueeze(const Value& x, int axis) {
  Shape shape = x->shape;
  shape.insert(shape.begin() + ir::resolve_axis(axis, x->rank() + 1), 1);
  return ir::reshape(x, shape);
}

Value squeeze(const Value& x, const Axes& axes) {
  Shape shape;
  for (int axis = 0; axis < x->rank(); ++axis) {
    const Size& size = x->shape[axis];
    if (std::ranges::any_of(axes, [&](int given) { return axis_of(x, given) == axis; })) {
      if (size == 1) continue;
      require(!equal(size, 1), formatted("{} != 1, or squeeze would drop that axis", size));
    }
    shape.push_back(size);
  }
  return ir::reshape(x, shape);
}

Value transpose(const Value& x, int a, int b) {
  if (x->rank() == 0) return x;
  Axes order = all_axes(x);
  std::swap(order[axis_of(x, a)], order[axis_of(x, b)]);
  return ir::permute(x, order);
}

Value expand(const Value& x, Shape shape) {
  const auto rank = std::ssize(shape);
  for (int axis = 0; axis < rank; ++axis) {
    if (shape[axis] == -1) shape[axis] = size_of(x, axis - rank);
  }
  return broadcast_to(x, shape);
}

Value slice_between(const Value& x, int axis, const std::optional<Size>& start,
                    const std::optional<Size>& end, int64_t step) {
  if (step < 1) refuse("a slice's step must be positive, not {}", step);
  const Size& size = size_of(x, axis);
  const Size first = start ? clamped(*start, size) : 0, last = end ? clamped(*end, size) : size;
  return ir::slice(x, axis, first, ceil_div(max(last - first, 0), step), step);
}

Value narrow(const Value& x, int axis, const Size& start, const Size& length) {
  const Size& size = size_of(x, axis);
  const Size first = from_start(start, size);
  require(at_least(first, 0) & at_least(length, 0) & at_most(first + length, size),
          formatted("0 <= {} <= {} <= {}", first, first + length, size));
  return ir::slice(x, axis, first, length);
}

Value select(const Value& x, int axis, const Size& index) {
  return squeeze(narrow(x, axis, index, 1), {axis});
}

Value flip(Value x, const Axes& axes) {
  for (const int axis : axes) x = ir::slice(x, axis, size_of(x, axis) - 1, size_of(x, axis), -1);
  return x;
}

std::vector<Value> split(const Value& x, int axis, const Shape& lengths) {
  std::vector<Value> parts;
  Size start = 0;
  for (const Size& length : not_negative(lengths)) {
    parts.push_back(ir::slice(x, axis, start, length));
    start = start + length;
  }
  require_equal(start, size_of(x, axis));
  return parts;
}

std::vector<Value> split_every(const Value& x, int axis, const Size& length) {
  const Size& size = size_of(x, axis);
  const Size count = size == 0 ? 1 : ceil_div(size, length);
  if (!count.is_constant()) {
    refuse("splitting {} into parts of {} gives a varying number of them; make that size static", size,
           length);
  }
  Shape lengths(count.constant(), length);
  lengths.back() = size - length * (count - 1);
  return split(x, axis, lengths);
}

std::vector<Value> chunk(const Value& x, int axis, int64_t count) {
  const Size& size = size_of(x, axis);
  const Size length = ceil_div(size, count);
  if (size.is_constant() && size != 0) return split_every(x, axis, length);
  // PyTorch gives fewer chunks where the last would be empty.
  Shape lengths(count, length);
  lengths.back() = size - length * (count - 1);
  require(at_least(lengths.back(), 1) | equal(size, 0), formatted("{} to make {} chunks", size, count));
  return split(x, axis, lengths);
}

}  // namespace ingot::importer
