#include "analysis/factors.h"

#include <algorithm>

namespace ingot::analysis {
namespace {

Size product_of_axes(const Shape& shape, int64_t first, int64_t end) {
  return product({shape.begin() + first, shape.begin() + end});
}

}  // namespace

JoinedSizes::JoinedSizes(Size rows, std::optional<Size> length, std::optional<Size> packed)
    : extents_{std::move(rows), std::move(length), std::move(packed)} {
  for (const std::optional<Size>& extent : extents_) {
    if (extent) growing_.push_back(extent->symbols().at(0));
  }
}

bool JoinedSizes::is_fixed(const Size& size) const {
  const std::vector<Symbol> symbols = size.symbols();
  return std::find_first_of(symbols.begin(), symbols.end(), growing_.begin(), growing_.end()) ==
         symbols.end();
}

std::vector<Factor> JoinedSizes::factors_of(const Shape& shape, int axis) const {
  std::vector<Factor> factors;
  Size outer = 1, rest = shape[axis];
  for (const Role role : {Role::Rows, Role::Packed, Role::Length}) {
    const std::optional<Size>& extent = (*this)[role];
    while (extent && !is_fixed(rest)) {
      const std::optional<Size> inner = exact_div(rest, *extent);
      if (!inner) break;
      factors.push_back({role, axis, outer});
      outer = outer * *extent;
      rest = *inner;
    }
  }
  return factors;
}

bool JoinedSizes::explains(const std::vector<Factor>& factors, const Shape& shape) const {
  Shape rest = shape;
  for (const Factor& factor : factors) {
    const std::optional<Size> others = exact_div(rest[factor.axis], (*this)[factor.role].value());
    if (!others) return false;
    rest[factor.axis] = *others;
  }
  const auto names_a_request = [](const Factor& factor) { return factor.role != Role::Length; };
  return std::ranges::count_if(factors, names_a_request) <= 1 &&
         std::ranges::all_of(rest, [&](const Size& size) { return is_fixed(size); });
}

// A digit stays one if as many elements come before it, or after it. Either suffices, and a reshape that is
// valid only under a guard may show just one.
std::optional<Factor> JoinedSizes::reshaped(const Factor& factor, const Shape& from, const Shape& to) const {
  const Size& extent = (*this)[factor.role].value();
  const Size before = product_of_axes(from, 0, factor.axis) * factor.outer;
  const std::optional<Size> inner = exact_div(from[factor.axis], factor.outer * extent);
  if (!inner) return std::nullopt;
  const Size after = *inner * product_of_axes(from, factor.axis + 1, std::ssize(from));
  for (int axis = 0; axis < std::ssize(to); ++axis) {
    const std::optional<Size> others = is_fixed(to[axis]) ? std::nullopt : exact_div(to[axis], extent);
    if (!others) continue;
    const std::optional<Size> outer = exact_div(before, product_of_axes(to, 0, axis));
    if (outer && exact_div(*others, *outer)) return Factor{factor.role, axis, *outer};
    const std::optional<Size> within = exact_div(after, product_of_axes(to, axis + 1, std::ssize(to)));
    if (const auto rest = within ? exact_div(*others, *within) : std::nullopt)
      return Factor{factor.role, axis, *rest};
  }
  return std::nullopt;
}

}  // namespace ingot::analysis
