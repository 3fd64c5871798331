#include "codegen/steps/ranges.h"

#include <algorithm>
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
    parts_.push_back({.least = measure.min(), .most = measure.max(), .sample = sample_at(sizes, 1, fixed)});
  }

  // Not if it would leave less than a doubling, or a part that the sizes step over.
  void cut_if_worthwhile(int64_t limit) {
    const std::optional<SymbolValues> sample = sample_up_to(measure_, limit, sizes_, fixed_);
    if (sample && limit * 2 <= measure_.max() && measure_.evaluate(*sample) >= parts_.back().least)
      cut(limit);
  }

  // Leaves a part that ends at `limit`. What is left above joins the next part, unless it has the sample.
  void cut(int64_t limit, std::optional<SymbolValues> sample = {}) {
    auto upper = std::ranges::find_if(parts_, [&](const Variant& x) { return x.most >= limit; });
    if (upper == parts_.end() || limit < upper->least) return;
    const bool is_below = measure_.evaluate(upper->sample) <= limit;
    if (!sample && !is_below) sample = sample_up_to(measure_, limit, sizes_, fixed_);
    Variant lower{.least = upper->least, .most = limit, .sample = sample.value_or(upper->sample)};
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
  if (cuts.least > 0) ranges.cut(cuts.least - 1);
  ranges.cut(cuts.most);
  Variants variants = std::move(ranges).variants();
  if (cuts.least > 0 || cuts.most < INT64_MAX)
    std::erase_if(variants,
                  [&](const Variant& part) { return part.most < cuts.least || part.least > cuts.most; });
  return variants;
}

bool holds_at(const Condition& condition, const SymbolValues& sample) {
  try {
    return condition.holds(sample);
  } catch (const Error&) {
    return false;
  }
}

}  // namespace ingot::codegen
