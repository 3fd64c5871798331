// Operators that move elements by their places alone.
#include <algorithm>

#include "import/onnx/table.h"

namespace ingot::importer::onnx {
namespace {

Axes axes_or_all(Op op, int position) {
  return op.has("axes") || op.has(position) ? op.axes(position, op.x()->rank()) : all_axes(op.x());
}

Value reshape_of(Op op) {
  Shape shape = op.sizes(1);
  if (std::ranges::count(shape, Size(-1)) > 1) refuse("the shape {} has more than one -1", shape);
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 0 && !op.flag("allowzero")) shape[axis] = size_of(op.x(), axis);
    if (shape[axis] != -1) not_negative({shape[axis]});
  }
  // A dynamic size that turns out to be 0 keeps the input's too. That fits only if another can be 0.
  const auto may_vanish = [](const Size& size) { return size.min() <= 0; };
  if (!op.flag("allowzero") && std::ranges::count_if(shape, may_vanish) > 1) {
    for (int axis = 0; axis < std::min<int64_t>(std::ssize(shape), op.x()->rank()); ++axis) {
      const Size &size = shape[axis], &kept = op.x()->shape[axis];
      if (size.is_constant() || exact_div(kept, size)) continue;
      require(at_least(size, 1) | equal(kept, 0), formatted("{} >= 1, or Reshape would keep {}", size, kept));
    }
  }
  return reshape_to(op.x(), shape);
}

Value flatten_of(Op op) {
  const Shape& shape = op.x()->shape;
  const auto split = op.integer("axis", 1) == op.x()->rank() ? shape.end() : shape.begin() + op.axis(1);
  return ir::reshape(op.x(), {product({shape.begin(), split}), product({split, shape.end()})});
}

Value squeeze_of(Op op) {
  Value x = op.x();
  const Axes axes = axes_or_all(op, 1);
  if (op.has("axes") || op.has(1)) {
    for (const int axis : axes) x = conform(x, axis, 1);
  }
  return squeeze(x, axes);
}

Value unsqueeze_of(Op op) {
  const size_t added = op.has("axes") ? op.attribute("axes").list().size() : op.elements(1).size();
  Axes axes = op.axes(1, op.x()->rank() + static_cast<int>(added));
  std::sort(axes.begin(), axes.end());
  Value x = op.x();
  for (const int axis : axes) x = unsqueeze(x, axis);
  return x;
}

Value transpose_of(Op op) {
  const Axes all = all_axes(op.x());
  const Integers order = op.has("perm") ? op.each("perm", all.size(), 0) : Integers(all.rbegin(), all.rend());
  return ir::permute(op.x(), {order.begin(), order.end()});
}

Value tile(Op op) {
  const Shape counts = not_negative(op.sizes(1));
  return repeat(with_rank(op.x(), static_cast<int>(counts.size())), counts);
}

Value concat_of(Op op) {
  for (const Value& part : op.tensors()) with_rank(part, op.x()->rank());
  return concatenate(op.tensors(), op.axis(0));
}

std::vector<Value> split_of(Op op) {
  const int64_t count = std::ssize(op.node.outputs);
  Shape lengths = op.has("split") ? op.attribute("split").sizes() : op.sizes(1);
  if (lengths.empty()) {
    const Size& size = size_of(op.x(), op.axis(0));
    lengths.assign(op.positive("num_outputs", count), ceil_div(size, count));
    if (op.has("num_outputs")) lengths.back() = size - lengths[0] * (count - 1);
  }
  if (std::ssize(lengths) != count) refuse("it has {} outputs for the parts {}", count, lengths);
  return split(op.x(), op.axis(0), lengths);
}

// A bound of a slice that runs backwards, as a place from `least` up to the last.
Size clamped_backwards(const Size& bound, const Size& size, int64_t least) {
  if (bound.min() >= size.max()) return size - 1;
  if (bound.max() < -size.max()) return min(least, size - 1);
  if (bound.max() >= 0) require(at_least(bound, 0), formatted("{} >= 0", bound));
  return min(max(bound.max() < 0 ? bound + size : bound, least), size - 1);
}

Value slice_of(Op op) {
  Value x = op.x();
  const Shape starts = op.sizes(1), ends = op.sizes(2);
  const Axes axes = op.has(3) ? op.axes(3, x->rank()) : axes_from(0, static_cast<int>(starts.size()));
  const Integers steps = op.has(4) ? op.integers(4) : Integers(axes.size(), 1);
  if (starts.size() != axes.size() || ends.size() != axes.size() || steps.size() != axes.size())
    refuse("the starts {}, ends {}, axes {} and steps {} differ in number", starts, ends, axes, steps);
  for (size_t i = 0; i < axes.size(); ++i) {
    const Size size = size_of(x, axes[i]);
    const int64_t step = std::clamp(steps[i], -size.max() - 1, size.max() + 1);
    if (step >= 0) {
      x = slice_between(x, axes[i], starts[i], ends[i], step);
      continue;
    }
    const Size first = clamped_backwards(starts[i], size, 0), end = clamped_backwards(ends[i], size, -1);
    x = ir::slice(x, axes[i], first, ceil_div(max(first - end, 0), -step), step);
  }
  return x;
}

// The amounts that `padded` takes, from those before and after each of these axes.
Shape as_pairs(const Value& x, const Axes& axes, const Shape& pads) {
  if (pads.size() != 2 * axes.size()) refuse("the pads {} must be two for each of the axes {}", pads, axes);
  Shape pairs(2 * x->shape.size());
  for (size_t i = 0; i < axes.size(); ++i) {
    const size_t place = 2 * (x->shape.size() - 1 - axes[i]);
    pairs[place] = pads[i];
    pairs[place + 1] = pads[axes.size() + i];
  }
  return pairs;
}

// Pads before it crops, since ONNX may crop into the padding.
Value filled_around(const Value& x, const Shape& pairs, double value) {
  Shape added, removed;
  for (const Size& amount : pairs) added.push_back(max(amount, 0)), removed.push_back(min(amount, 0));
  return padded(padded(x, added, value), removed, value);
}

Value pad_of(Op op) {
  const Value& x = op.x();
  const Shape pairs = as_pairs(x, axes_or_all(op, 3), op.sizes(1));
  const std::string_view mode = op.choice("mode", {"constant", "reflect", "edge", "wrap"});
  if (mode == "reflect") return padded(x, pairs, Border::Reflect);
  if (mode != "constant") return padded(x, pairs, mode == "edge" ? Border::Replicate : Border::Circular);
  const std::optional<Number> known = op.has(2) && op[2]->shape != Shape{0} ? op.known(2) : Number(0.0);
  if (const auto value = known ? as_constant(*known) : std::nullopt) return filled_around(x, pairs, *value);
  const Value inside = filled_around(ir::full(x->shape, Size(1), DType::Bool), pairs, 0);
  return build(where(inside, filled_around(x, pairs, 0), reshape_to(op[2], {})));
}

Value center_crop_pad(Op op) {
  const Axes axes = axes_or_all(op, 2);
  const Shape sizes = op.sizes(1);
  if (sizes.size() != axes.size())
    refuse("the shape {} must have a size for each of the axes {}", sizes, axes);
  Shape pads(2 * axes.size());
  for (size_t i = 0; i < axes.size(); ++i) {
    const Size added = sizes[i] - size_of(op.x(), axes[i]);
    pads[i] = floor_div(max(added, 0), 2) - floor_div(max(-added, 0), 2);
    pads[axes.size() + i] = added - pads[i];
  }
  return padded(op.x(), as_pairs(op.x(), axes, pads), 0);
}

bool is_depth_first(Op op) { return op.choice("mode", {"DCR", "CRD"}) == "DCR"; }

Value depth_to_space(Op op) {
  const Shape& shape = with_rank(op.x(), 4)->shape;
  const Size block = op.positive("blocksize");
  const Value blocks = is_depth_first(op)
                           ? ir::permute(unflatten(op.x(), 1, {block, block, -1}), {0, 3, 4, 1, 5, 2})
                           : ir::permute(unflatten(op.x(), 1, {-1, block, block}), {0, 1, 4, 2, 5, 3});
  return ir::reshape(blocks, {shape[0], blocks->shape[1], shape[2] * block, shape[3] * block});
}

Value space_to_depth(Op op) {
  const Size block = op.positive("blocksize");
  const Value blocks = unflatten(unflatten(with_rank(op.x(), 4), 3, {-1, block}), 2, {-1, block});
  return flatten(ir::permute(blocks, is_depth_first(op) ? Axes{0, 3, 5, 1, 2, 4} : Axes{0, 1, 3, 5, 2, 4}), 1,
                 3);
}

Value expand_of(Op op) {
  return broadcast_to(op.x(), common_shape(op.x()->shape, not_negative(op.sizes(1))));
}

}  // namespace

Table shape_rows() {
  return {
      {"Reshape", "allowzero", reshape_of},
      {"Flatten", "axis", flatten_of},
      {"Squeeze", "axes", squeeze_of},
      {"Unsqueeze", "axes", unsqueeze_of},
      {"Transpose", "perm", transpose_of},
      {"Expand", "", expand_of},
      {"Tile", "", tile},
      {"Concat", "axis", concat_of},
      {"Split", "axis split num_outputs", split_of},
      {"Slice", "", slice_of},
      {"Pad", "mode", pad_of},
      {"CenterCropPad", "axes", center_crop_pad},
      {"DepthToSpace", "blocksize mode", depth_to_space},
      {"SpaceToDepth", "blocksize mode", space_to_depth},
  };
}

}  // namespace ingot::importer::onnx
