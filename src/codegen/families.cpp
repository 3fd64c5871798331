#include "codegen/families.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "ingot/error.h"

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

// Adjoining ranges of a measure that cover all its values.
class Ranges {
 public:
  Ranges(const Size& measure, const Shape& sizes, const SymbolValues& fixed)
      : measure_(measure), sizes_(sizes), fixed_(fixed) {
    parts_.push_back({.sample = sample_at(sizes, 1, fixed), .least = measure.min(), .most = measure.max()});
  }

  // Not if it would leave less than a doubling, or a part that the sizes step over.
  void cut_if_worthwhile(int64_t limit) {
    const std::optional<SymbolValues> sample = sample_up_to(measure_, limit, sizes_, fixed_);
    if (sample && limit * 2 <= measure_.max() && measure_.evaluate(*sample) >= parts_.back().least)
      cut(limit);
  }

  // Leaves a part that ends at `limit`. What is left above joins the next part, unless it has the sample.
  void cut(int64_t limit, std::optional<SymbolValues> sample = {}) {
    auto upper =
        std::find_if(parts_.begin(), parts_.end(), [&](const Variant& x) { return x.most >= limit; });
    if (upper == parts_.end() || limit < upper->least) return;
    const bool is_below = measure_.evaluate(upper->sample) <= limit;
    if (!sample && !is_below) sample = sample_up_to(measure_, limit, sizes_, fixed_);
    Variant lower{.sample = sample.value_or(upper->sample), .least = upper->least, .most = limit};
    if (upper->most == limit || (is_below && upper + 1 != parts_.end())) upper = parts_.erase(upper);
    if (upper != parts_.end()) upper->least = limit + 1;
    parts_.insert(upper, std::move(lower));
  }

  Variants variants() && {
    for (size_t i = 1; i < parts_.size(); ++i) {
      parts_[i].when = at_least(measure_, parts_[i].least);
      parts_[i - 1].when = parts_[i - 1].when & !parts_[i].when;
    }
    return std::move(parts_);
  }

 private:
  const Size& measure_;
  const Shape& sizes_;
  const SymbolValues& fixed_;
  Variants parts_;
};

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

std::optional<SymbolValues> sample_up_to(const Size& measure, int64_t limit, const Shape& sizes,
                                         const SymbolValues& fixed) {
  const auto fits = [&](const SymbolValues& sample) {
    try {
      for (const Size& size : sizes) size.evaluate(sample);
      return measure.evaluate(sample) <= limit;
    } catch (const Error&) {
      return false;  // the sample breaks a guard, and a size divides by zero
    }
  };
  double low = 0, high = 1;
  for (int i = 0; i < 20; ++i) {
    const double middle = (low + high) / 2;
    (fits(sample_at(sizes, middle, fixed)) ? low : high) = middle;
  }
  SymbolValues sample = sample_at(sizes, low, fixed);
  if (!fits(sample)) return std::nullopt;
  // A step of one symbol may be too long where another's still fits. A kernel that is tuned well below the
  // limit may need a further wave at the limit.
  for (const Symbol& symbol : measure.symbols()) {
    if (fixed.contains(symbol.name)) continue;
    SymbolValues probe = sample;
    for (int64_t most = symbol.max; sample[symbol.name] < most;) {
      probe[symbol.name] = most - (most - sample[symbol.name]) / 2;
      if (fits(probe)) {
        sample = probe;
      } else {
        most = probe[symbol.name] - 1;
      }
    }
  }
  return sample;
}

Variants split_range(const Size& measure, const Cuts& cuts, const Shape& sizes, const SymbolValues& fixed) {
  Ranges ranges(measure, sizes, fixed);
  for (const int64_t limit : cuts.wanted) ranges.cut_if_worthwhile(limit);
  const bool is_known = sample_at(sizes, 1, cuts.example) == cuts.example;
  if (is_known && std::ranges::includes(cuts.example, fixed) && measure.evaluate(cuts.example) > 0)
    ranges.cut(measure.evaluate(cuts.example), cuts.example);
  for (const int64_t limit : cuts.needed) ranges.cut(limit);
  return std::move(ranges).variants();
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
