// Composites that put a tensor together from parts of others.
#include "import/composites/composites.h"

namespace ingot::importer {
namespace {

int padded_axes(const Value& x, const Shape& amounts) {
  const int count = static_cast<int>(amounts.size()) / 2;
  if (amounts.size() % 2 != 0 || count > x->rank()) refuse("cannot pad {} by {}", x->shape, amounts);
  return count;
}

// Takes off what negative amounts ask for, and leaves those amounts 0.
Value crop(const Value& x, int axis, Size& before, Size& after) {
  const Size start = max(-before, 0), length = size_of(x, axis) - start - max(-after, 0);
  before = max(before, 0);
  after = max(after, 0);
  return narrow(x, axis, start, length);
}

Value border_of(const Value& x, int axis, const Size& length, Border border, bool before) {
  const Size& size = size_of(x, axis);
  if (border == Border::Circular) return narrow(x, axis, before ? size - length : 0, length);
  if (border == Border::Replicate) return repeat_each(narrow(x, axis, before ? 0 : -1, 1), axis, length);
  require(at_most(length, size - 1), formatted("{} < {} to reflect", length, size));
  return ir::slice(x, axis, before ? length : size - 2, length, -1);
}

}  // namespace

Value concatenate(std::vector<Value> parts, int axis) {
  if (parts.empty()) refuse("there is nothing to concatenate");
  DType dtype = DType::Bool;
  for (const Value& part : parts) dtype = promote(dtype, part->dtype);
  // PyTorch lets an empty vector join tensors of any rank.
  const Value first = parts[0];
  std::erase_if(parts, [](const Value& part) { return part->shape == Shape{0}; });
  if (parts.empty()) return ir::cast(first, dtype);
  Shape shape = parts[0]->shape;
  for (Value& part : parts) {
    shape[axis_of(parts[0], axis)] = size_of(part, axis);
    part = ir::cast(conform(part, shape), dtype);
  }
  return ir::concat(std::move(parts), axis);
}

Value stack(std::vector<Value> parts, int axis) {
  for (Value& part : parts) part = unsqueeze(part, axis);
  return concatenate(std::move(parts), axis);
}

Value roll(const Value& x, int axis, const Size& shift) {
  const Size& size = size_of(x, axis);
  const Size moved = size == 0 ? 0 : mod(shift, max(size, 1));
  if (moved == 0) return x;
  return ir::concat({ir::slice(x, axis, size - moved, moved), ir::slice(x, axis, 0, size - moved)}, axis);
}

Value repeat(const Value& x, const Shape& counts) {
  if (counts.size() < x->shape.size()) refuse("cannot repeat {} by {}", x->shape, counts);
  Shape sizes = x->shape, single, repeated, merged;
  sizes.insert(sizes.begin(), counts.size() - sizes.size(), 1);
  for (size_t i = 0; i < counts.size(); ++i) {
    merged.push_back(counts[i] * sizes[i]);
    if (counts[i] != 1) {
      single.emplace_back(1);
      repeated.push_back(counts[i]);
    }
    if (counts[i] == 1 || sizes[i] != 1) {
      single.push_back(sizes[i]);
      repeated.push_back(sizes[i]);
    }
  }
  return ir::reshape(ir::broadcast(ir::reshape(x, single), repeated), merged);
}

Value repeat_each(const Value& x, int axis, const Size& count) {
  if (count == 1) return x;
  axis = axis_of(x, axis);
  const Value single = unsqueeze(x, axis + 1);
  Shape shape = single->shape;
  shape[axis + 1] = count;
  return flatten(ir::broadcast(single, shape), axis, axis + 1);
}

Value padded(Value x, const Shape& amounts, double value) {
  Shape before(x->rank()), after(x->rank());
  for (size_t i = 0; i < static_cast<size_t>(padded_axes(x, amounts)); ++i) {
    const int axis = x->rank() - 1 - static_cast<int>(i);
    before[axis] = amounts[2 * i];
    after[axis] = amounts[2 * i + 1];
    x = crop(x, axis, before[axis], after[axis]);
  }
  return ir::pad(x, before, after, value);
}

Value padded(Value x, const Shape& amounts, Border border) {
  for (size_t i = 0; i < static_cast<size_t>(padded_axes(x, amounts)); ++i) {
    const int axis = x->rank() - 1 - static_cast<int>(i);
    Size before = amounts[2 * i], after = amounts[2 * i + 1];
    // A circle closes after the cropping, but a mirror also shows what is cropped.
    if (border == Border::Circular) x = crop(x, axis, before, after);
    std::vector<Value> parts{x};
    if (before.max() > 0) parts.insert(parts.begin(), border_of(x, axis, max(before, 0), border, true));
    if (after.max() > 0) parts.push_back(border_of(x, axis, max(after, 0), border, false));
    x = crop(ir::concat(parts, axis), axis, before, after);
  }
  return x;
}

Value replace_slice(const Value& x, const Value& part, int axis, const std::optional<Size>& start,
                    const std::optional<Size>& end, int64_t step) {
  const Value fitted = ir::cast(conform(part, slice_between(x, axis, start, end, step)->shape), x->dtype);
  const Size &size = size_of(x, axis), &length = size_of(fitted, axis);
  const Size first = size - size_of(slice_between(x, axis, start, {}), axis);
  if (step == 1) {
    std::vector<Value> parts{fitted};
    const Size last = first + length;
    if (first != 0) parts.insert(parts.begin(), ir::slice(x, axis, 0, first));
    if (last != size) parts.push_back(ir::slice(x, axis, last, size - last));
    return ir::concat(parts, axis);
  }
  // One place in each run of `step`, as where pairs are interleaved.
  if (length * step == size && first.min() >= 0 && first.max() < step) {
    const int inner = axis_of(x, axis) + 1;
    const Value runs = unflatten(x, axis, {length, step});
    const Term is_replaced = is_equal(positions(runs, inner), first);
    return ir::reshape(build(where(is_replaced, unsqueeze(fitted, inner), runs), x->dtype), x->shape);
  }
  // Each position reads either itself, or its element of `part`, which is put behind x.
  const Term own = ir::iota(size), offset = own - first, element = call(Fn::FloorDiv, {offset, Size(step)});
  const Term inside = call(Fn::And, {is_at_most(0, offset), is_less(element, length)});
  const Term replaced = call(Fn::And, {inside, is_equal(element * Size(step), offset)});
  return index_select(ir::concat({x, fitted}, axis), axis, build(where(replaced, element + size, own)));
}

}  // namespace ingot::importer
