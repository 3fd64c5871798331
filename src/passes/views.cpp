#include "passes/views.h"

#include <algorithm>
#include <numeric>

namespace ingot::passes {

using namespace ir;

namespace {

// The axes that are not of size 1.
std::vector<int> real_axes(const Shape& shape) {
  std::vector<int> axes;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] != 1) axes.push_back(axis);
  }
  return axes;
}

Shape reordered(const Shape& shape, const std::vector<int>& order) {
  return transformed(order, [&](const int axis) { return shape[axis]; });
}

// A run of axes before a reshape, and the run after it that holds the same elements.
struct Group {
  std::vector<int> from, to;
};

// Axes of size 1 are left out. Empty if the sizes cannot be matched.
std::vector<Group> match_axes(const Shape& from, const Shape& to) {
  const std::vector<int> a = real_axes(from), b = real_axes(to);
  std::vector<Group> groups;
  size_t i = 0, j = 0;
  while (i < a.size() && j < b.size()) {
    Group group{{a[i]}, {b[j]}};
    for (Size left = from[a[i++]], right = to[b[j++]]; left != right;) {
      const bool grow_left = divisible(right, left) || (!divisible(left, right) && left.max() < right.max());
      if (grow_left ? i == a.size() : j == b.size()) return {};
      if (grow_left) {
        group.from.push_back(a[i]);
        left = left * from[a[i++]];
      } else {
        group.to.push_back(b[j]);
        right = right * to[b[j++]];
      }
    }
    groups.push_back(std::move(group));
  }
  return i == a.size() && j == b.size() ? groups : std::vector<Group>{};
}

// Possible where each group is repeated as a whole or not at all.
Value reshape_under_broadcast(const Value& x, const Shape& shape) {
  const Value& source = x->inputs[0];
  const std::vector<Group> groups = match_axes(x->shape, shape);
  if (groups.empty()) return nullptr;
  Shape small = shape;
  for (const Group& group : groups) {
    const auto repeated =
        std::ranges::count_if(group.from, [&](int axis) { return source->shape[axis] == 1; });
    if (repeated == 0) continue;
    if (repeated != std::ssize(group.from)) return nullptr;
    for (const int axis : group.to) small[axis] = 1;
  }
  return broadcast(reshaped(source, small), shape);
}

// Possible where each group's axes were neighbours before the permutation too.
Value reshape_under_permute(const Value& x, const Shape& shape) {
  const Value& source = x->inputs[0];
  const std::vector<int>& order = x->as<op::Permute>()->order;
  const std::vector<int> real = real_axes(source->shape);
  const auto place = [&](int axis) { return std::ranges::find(real, order[axis]) - real.begin(); };
  const std::vector<Group> groups = match_axes(x->shape, shape);
  if (groups.empty()) return nullptr;

  std::vector<int64_t> keys(shape.size(), -1);
  for (const Group& group : groups) {
    for (size_t i = 1; i < group.from.size(); ++i) {
      if (place(group.from[i]) != place(group.from[i - 1]) + 1) return nullptr;
    }
    for (const int axis : group.to) keys[axis] = place(group.from[0]);
  }
  // An axis of size 1 follows the one before it, with which a stack along it is likely to be flattened.
  for (size_t axis = 1; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) keys[axis] = keys[axis - 1];
  }
  std::vector<int> stored(shape.size());
  std::iota(stored.begin(), stored.end(), 0);
  std::ranges::stable_sort(stored, [&](int a, int b) { return keys[a] < keys[b]; });
  return permuted(reshaped(source, reordered(shape, stored)), inverse(stored));
}

Value sliced(const Value& x, const op::Slice& cut, const Size& length) {
  if (x->is<op::Broadcast>()) {
    const Value& source = x->inputs[0];
    Shape shape = x->shape;
    shape[cut.axis] = length;
    return broadcast(source->shape[cut.axis] == 1 ? source : sliced(source, cut, length), shape);
  }
  if (const auto* inner = x->as<op::Permute>()) {
    return permuted(sliced(x->inputs[0], {inner->order[cut.axis], cut.start, cut.step}, length),
                    inner->order);
  }
  if (x->is<op::Iota>() && cut.start == 0 && cut.step == 1) return iota(length);
  return slice(x, cut.axis, cut.start, length, cut.step);
}

}  // namespace

Value permuted(const Value& x, const std::vector<int>& order) {
  if (x->is<op::Broadcast>()) return broadcast(permuted(x->inputs[0], order), reordered(x->shape, order));
  Value result = permute(x, order);
  const auto* merged = result->as<op::Permute>();
  if (merged == nullptr) return result;
  std::vector<int> moved;
  for (const int axis : real_axes(result->shape)) moved.push_back(merged->order[axis]);
  return std::is_sorted(moved.begin(), moved.end()) ? reshaped(result->inputs[0], result->shape) : result;
}

Value reshaped(const Value& x, const Shape& shape) {
  if (x->shape == shape) return x;
  if (x->is<op::Reshape>()) return reshaped(x->inputs[0], shape);
  Value moved;
  if (x->is<op::Broadcast>()) moved = reshape_under_broadcast(x, shape);
  if (x->is<op::Permute>()) moved = reshape_under_permute(x, shape);
  return moved ? moved : reshape(x, shape);
}

Value apply_view(const Node& view, const Value& x) {
  if (const Instruction* filling = filling_of(x)) return full(view.shape, filling->scalar, x->dtype);
  if (const auto* cut = view.as<op::Slice>()) return sliced(x, *cut, view.shape[cut->axis]);
  if (const auto* order = view.as<op::Permute>()) return permuted(x, order->order);
  return view.is<op::Reshape>() ? reshaped(x, view.shape) : broadcast(x, view.shape);
}

const Value& without_broadcast(const Value& x) { return x->is<op::Broadcast>() ? x->inputs[0] : x; }

const Instruction* filling_of(const Value& x) {
  const auto* pointwise = x->as<op::Pointwise>();
  if (pointwise == nullptr || pointwise->expr.instructions.back().fn != Fn::Scalar) return nullptr;
  return &pointwise->expr.instructions.back();
}

std::optional<int> coordinate_axis(const Value& x) {
  const Value& small = without_broadcast(x);
  const std::vector<int> axes = real_axes(small->shape);
  const Value& source = small->is<op::Reshape>() ? small->inputs[0] : small;
  if (!source->is<op::Iota>() || axes.size() != 1) return std::nullopt;
  return axes[0];
}

Value channel_constant(const Value& x, Fn fn, const Value& operand) {
  const auto* pointwise = x ? x->as<op::Pointwise>() : nullptr;
  if (pointwise == nullptr || x->inputs.size() != 2 || x->rank() == 0 || !is_float(x->dtype)) return nullptr;
  const std::vector<Instruction>& instructions = pointwise->expr.instructions;
  if (instructions.size() != 3 || instructions[0].fn != Fn::Operand || instructions[1].fn != Fn::Operand ||
      instructions[2].fn != fn || instructions[0].operand == instructions[1].operand ||
      instructions[2].arguments[0] == instructions[2].arguments[1]) {
    return nullptr;
  }
  if (x->inputs[0] != operand && x->inputs[1] != operand) return nullptr;
  const Value& other = without_broadcast(x->inputs[x->inputs[0] == operand ? 1 : 0]);
  const Size& channels = x->shape.back();
  if (!other->is_constant || other->shape.back() != channels || product(other->shape) != channels)
    return nullptr;
  return reshaped(other, {channels});
}

}  // namespace ingot::passes
