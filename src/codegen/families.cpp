#include "codegen/families.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace ingot::codegen {
namespace {

// Every symbol the same fraction of the way up its range, on a logarithmic scale.
SymbolValues sample_at(const Shape& sizes, double fraction, SymbolValues values) {
  for (const Size& size : sizes) {
    for (const Symbol& symbol : size.symbols()) {
      const auto low = static_cast<double>(std::max<int64_t>(symbol.min, 1)),
                 high = static_cast<double>(symbol.max);
      values.try_emplace(symbol.name, std::clamp<int64_t>(std::llround(low * std::pow(high / low, fraction)),
                                                          symbol.min, symbol.max));
    }
  }
  return values;
}

}  // namespace

Finish Finish::regrouped(const std::vector<std::vector<int>>& groups) const {
  Finish finish = *this;
  for (View& operand : finish.operands) operand = operand.regrouped(groups);
  finish.result = result.regrouped(groups);
  return finish;
}

std::vector<std::vector<int>> rows_and_length(int rank, const std::vector<int>& axes) {
  std::vector<int> others = axis_range(0, rank);
  std::erase_if(others, [&](int axis) { return std::find(axes.begin(), axes.end(), axis) != axes.end(); });
  return {others, axes};
}

int power_of_two(int64_t least, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(least, 1, most))));
}

Variants only(Rendered rendered) {
  return {{.candidates = {{.render = [rendered = std::move(rendered)] { return rendered; }}}}};
}

Variants split_range(const Size& measure, const std::vector<int64_t>& limits, const Shape& sizes,
                     const SymbolValues& fixed) {
  Variants variants;
  int64_t least = measure.min();
  const auto above = [&] { return variants.empty() ? Condition{} : at_least(measure, least); };
  for (const int64_t limit : limits) {
    // A range that covers less than a doubling is not worth a kernel.
    if (limit * 2 > measure.max()) continue;
    double low = 0, high = 1;
    for (int i = 0; i < 20; ++i) {
      const double middle = (low + high) / 2;
      (measure.evaluate(sample_at(sizes, middle, fixed)) <= limit ? low : high) = middle;
    }
    // Nor is one that the sizes step over.
    SymbolValues sample = sample_at(sizes, low, fixed);
    if (const int64_t reached = measure.evaluate(sample); reached < least || reached > limit) continue;
    variants.push_back(
        {.when = above() & at_most(measure, limit), .sample = std::move(sample), .least = least});
    least = limit + 1;
  }
  variants.push_back({.when = above(), .sample = sample_at(sizes, 1, fixed), .least = least});
  return variants;
}

Variants unless_empty(const Size& size, const View& result, Variants fast,
                      const std::function<Variants()>& plain) {
  if (size.min() > 0 || divisible(product(result.layout.shape()), size)) return fast;
  for (Variant& variant : fast) variant.when = variant.when & at_least(size, 1);
  for (Variant& variant : plain()) {
    variant.when = variant.when & at_most(size, 0);
    fast.push_back(std::move(variant));
  }
  return fast;
}

void sort_candidates(Variant& variant) {
  std::stable_sort(variant.candidates.begin(), variant.candidates.end(),
                   [](const Candidate& a, const Candidate& b) { return a.estimate < b.estimate; });
}

}  // namespace ingot::codegen
