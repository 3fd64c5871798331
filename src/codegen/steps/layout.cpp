#include "codegen/steps/layout.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/lists.h"

namespace ingot::codegen {
namespace {

Axis coalesced(const Axis& modes) {
  Axis axis;
  for (const Mode& mode : modes) {
    if (mode.size == 1) continue;
    if (!axis.empty() && axis.back().stride == mode.size * mode.stride) {
      axis.back() = {axis.back().size * mode.size, mode.stride};
    } else {
      axis.push_back(mode);
    }
  }
  return axis;
}

template <class Predicate>
bool all_modes(const Layout& layout, Predicate predicate) {
  return std::ranges::all_of(layout.axes,
                             [&](const Axis& axis) { return std::ranges::all_of(axis, predicate); });
}

}  // namespace

Size Layout::size(int axis) const {
  Size result = 1;
  for (const Mode& mode : axes[axis]) result = result * mode.size;
  return result;
}

Shape Layout::shape() const {
  Shape result;
  for (int axis = 0; axis < rank(); ++axis) result.push_back(size(axis));
  return result;
}

Size Layout::span() const {
  if (product(shape()) == 0) return 0;
  Size result = 1;
  for (const Axis& axis : axes) {
    for (const Mode& mode : axis)
      result = result + (mode.size - 1) * (mode.stride.max() <= 0 ? -mode.stride : mode.stride);
  }
  return result;
}

Size Layout::distinct_elements() const {
  Size elements = 1;
  for (const Axis& axis : axes) {
    for (const Mode& mode : axis) elements = mode.stride == 0 ? elements : elements * mode.size;
  }
  return elements;
}

bool Layout::is_static() const {
  return offset.is_constant() && all_modes(*this, [](const Mode& mode) {
           return mode.size.is_constant() && mode.stride.is_constant();
         });
}

std::vector<int> axis_range(int first, int end) {
  std::vector<int> axes(end - first);
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Layout dense(const Shape& shape, const std::vector<int>& order) {
  Layout layout{0, std::vector<Axis>(shape.size())};
  const std::vector<int> axes = order.empty() ? axis_range(0, layout.rank()) : order;
  Size stride = 1;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    layout.axes[*axis] = coalesced({{shape[*axis], stride}});
    stride = stride * shape[*axis];
  }
  return layout;
}

Layout pitched(const Shape& shape, int alignment) {
  Shape padded = shape;
  padded.back() = round_up(shape.back(), alignment);
  Layout layout = dense(padded);
  layout.axes.back() = coalesced({{shape.back(), 1}});
  return layout;
}

Layout distinct_modes(const Layout& layout) {
  Layout result{layout.offset};
  for (const Axis& axis : layout.axes) {
    for (const Mode& mode : axis) {
      if (mode.stride != 0) result.axes.push_back({mode});
    }
  }
  return result;
}

Layout compacted(Layout layout) {
  Size stride = 1;
  for (auto axis = layout.axes.rbegin(); axis != layout.axes.rend(); ++axis) {
    for (auto mode = axis->rbegin(); mode != axis->rend(); ++mode) {
      if (mode->stride != 0) mode->stride = std::exchange(stride, stride * mode->size);
    }
    *axis = coalesced(*axis);
  }
  layout.offset = 0;
  return layout;
}

Layout regroup(const Layout& layout, const std::vector<std::vector<int>>& groups) {
  Layout result{layout.offset, {}};
  for (const std::vector<int>& group : groups) {
    Axis modes;
    for (const int axis : group)
      modes.insert(modes.end(), layout.axes[axis].begin(), layout.axes[axis].end());
    result.axes.push_back(coalesced(modes));
  }
  return result;
}

Layout permute(const Layout& layout, const std::vector<int>& order) {
  Layout result{layout.offset, {}};
  for (const int axis : order) result.axes.push_back(layout.axes[axis]);
  return result;
}

Layout broadcast(Layout layout, const Shape& shape) {
  for (int axis = 0; axis < layout.rank(); ++axis) {
    if (layout.axes[axis].empty()) layout.axes[axis] = coalesced({{shape[axis], 0}});
  }
  return layout;
}

std::optional<Layout> reshape(const Layout& layout, const Shape& shape) {
  if (product(shape) == 0) return dense(shape);
  Axis modes = regroup(layout, {axis_range(0, layout.rank())}).axes[0];
  if (modes.empty()) modes.push_back({1, 1});
  Layout result{layout.offset, std::vector<Axis>(shape.size())};
  for (int axis = result.rank() - 1; axis >= 0; --axis) {
    Axis taken;
    for (Size wanted = shape[axis]; wanted != 1;) {
      Mode& inner = modes.back();
      // The outermost mode holds all that is left, even where only a guard says so.
      const std::optional<Size> left = modes.size() == 1 ? Size(0) : exact_div(inner.size, wanted);
      if (left && *left != 1) {
        taken.insert(taken.begin(), {wanted, inner.stride});
        inner = {*left, inner.stride * wanted};
        break;
      }
      const std::optional<Size> rest = exact_div(wanted, inner.size);
      if (!rest) return std::nullopt;
      taken.insert(taken.begin(), inner);
      modes.pop_back();
      wanted = *rest;
    }
    result.axes[axis] = coalesced(taken);
  }
  return modes.size() == 1 ? std::optional(result) : std::nullopt;
}

std::optional<Layout> slice(Layout layout, int axis, const Size& start, const Size& length, int64_t step) {
  Axis& modes = layout.axes[axis];
  if (modes.empty()) modes.push_back({1, 1});
  // Only the outermost mode can be cut.
  const Size inner = Layout{0, {Axis(modes.begin() + 1, modes.end())}}.size(0);
  const std::optional<Size> first = exact_div(start, inner), count = exact_div(length, inner);
  if (!first || !count || (step != 1 && inner != 1)) return std::nullopt;
  layout.offset = layout.offset + *first * modes[0].stride;
  modes[0] = {*count, modes[0].stride * step};
  modes = coalesced(modes);
  return layout;
}

std::vector<std::vector<int>> rows_and_length(int rank, const std::vector<int>& axes) {
  std::vector<int> others = axis_range(0, rank);
  std::erase_if(others, [&](int axis) { return contains(axes, axis); });
  return {others, axes};
}

bool is_vector(const Layout& layout, int axis, int lanes) {
  if (lanes == 1) return true;
  if (layout.axes[axis].empty()) return false;
  Layout others = layout;
  const Mode inner = others.axes[axis].back();
  others.axes[axis].pop_back();
  return inner.stride == 1 && divisible(inner.size, lanes) && divisible(layout.offset, lanes) &&
         all_modes(others, [&](const Mode& mode) { return divisible(mode.stride, lanes); });
}

bool is_repeated(const Layout& layout, int axis, int lanes) {
  const Axis& modes = layout.axes[axis];
  return !varies_along(layout, axis) || (modes.back().stride == 0 && divisible(modes.back().size, lanes));
}

std::optional<Layout> unswapped(Layout layout, int axis) {
  Axis& modes = layout.axes[axis];
  if (modes.empty() || modes.back() != Mode{2, -1}) return std::nullopt;
  modes.back().stride = 1;
  modes = coalesced(modes);
  layout.offset = layout.offset - 1;
  return layout;
}

std::optional<Layout> whole_pairs(Layout layout, int axis) {
  Axis& modes = layout.axes[axis];
  if (modes.size() < 2 || modes.back() != Mode{2, 0} || modes.end()[-2].stride != 2) return std::nullopt;
  // A lone row may end in half a pair.
  if (layout.distinct_elements() == modes.end()[-2].size) return std::nullopt;
  modes.back().stride = 1;
  modes = coalesced(modes);
  if (!divisible(layout.offset, 2)) layout.offset = layout.offset - 1;
  return layout;
}

bool varies_along(const Layout& layout, int axis) {
  return std::ranges::any_of(layout.axes[axis], [](const Mode& mode) { return mode.stride != 0; });
}

Condition has_elements(const View& view) {
  Condition all;
  for (const Size& size : view.layout.shape()) all = all & at_least(size, 1);
  return all;
}

}  // namespace ingot::codegen
