// Where a tensor's elements lie. Every view of the graph is a change of layout, not a copy.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "base/condition.h"
#include "ingot/tensor.h"

namespace ingot::codegen {

struct Mode {
  Size size, stride;  // in elements
  bool operator==(const Mode&) const = default;
};

// An axis's coordinate is a number whose digits are its modes, the most significant first. So a reshape can
// merge axes that are not contiguous. No mode has size 1, and none could be merged with its neighbour.
using Axis = std::vector<Mode>;

struct Layout {
  Size offset;
  std::vector<Axis> axes;

  int rank() const { return static_cast<int>(axes.size()); }
  Size size(int axis) const;
  Shape shape() const;
  Size span() const;               // bounds the distance between any two elements, plus one
  Size distinct_elements() const;  // a repeated one counts once
  bool is_static() const;
  bool operator==(const Layout&) const = default;
};

// `order` lists the axes from outermost to innermost; empty is row-major.
Layout dense(const Shape& shape, const std::vector<int>& order = {});
// Row-major, with each row starting at a multiple of `alignment`.
Layout pitched(const Shape& shape, int alignment);

// An axis for each mode that does not repeat an element.
Layout distinct_modes(const Layout& layout);
// The same tensor, where the elements of `distinct_modes` lie in row-major order.
Layout compacted(Layout layout);

// Axis i of the result merges the axes in groups[i].
Layout regroup(const Layout& layout, const std::vector<std::vector<int>>& groups);
Layout permute(const Layout& layout, const std::vector<int>& order);
Layout broadcast(Layout layout, const Shape& shape);
// These two fail where no layout describes the result.
std::optional<Layout> reshape(const Layout& layout, const Shape& shape);
std::optional<Layout> slice(Layout layout, int axis, const Size& start, const Size& length, int64_t step = 1);

std::vector<int> axis_range(int first, int end);
// The groups that make a tensor [rows, length], where the length runs along `axes`.
std::vector<std::vector<int>> rows_and_length(int rank, const std::vector<int>& axes);
// Whether each aligned run of `lanes` coordinates along the axis is one aligned vector in memory.
bool is_vector(const Layout& layout, int axis, int lanes);
// Whether each such run is one element, repeated.
bool is_repeated(const Layout& layout, int axis, int lanes);
// If the axis runs backwards through each pair of neighbours, the layout that runs forwards.
std::optional<Layout> unswapped(Layout layout, int axis);
// If the axis has one element of each pair of neighbours twice, the layout that has the whole pairs.
std::optional<Layout> whole_pairs(Layout layout, int axis);
bool varies_along(const Layout& layout, int axis);

struct Inlined;

struct View {
  // An iota, whose elements are their offsets, an inlined tensor, or what a kernel makes itself.
  static constexpr int kNoBuffer = -1;
  int buffer = kNoBuffer;
  DType dtype = DType::F32;
  Layout layout;
  bool is_weight = false;     // the buffer does not change from run to run
  bool is_parameter = false;  // an input or state that has its value before a run's first kernel starts
  std::shared_ptr<const Inlined> inlined;

  View with(Layout other) const {
    return {buffer, dtype, std::move(other), is_weight, is_parameter, inlined};
  }
  bool is_iota() const { return buffer == kNoBuffer && !inlined; }
  bool is_settled() const { return is_weight || is_parameter; }  // no kernel of a run needs to wait for it
  View regrouped(const std::vector<std::vector<int>>& groups) const { return with(regroup(layout, groups)); }
  View flattened() const { return regrouped({axis_range(0, layout.rank())}); }
  bool operator==(const View&) const = default;
};

// Axis by axis, so that views which differ only in static sizes get equal conditions.
Condition has_elements(const View& view);

}  // namespace ingot::codegen
