#pragma once

#include <string>

#include "ingot/size.h"

namespace ingot {

// A predicate on symbols. It holds where `margin` is not negative, so it needs no algebra of its own.
struct Condition {
  Size margin = 0;

  bool holds(const SymbolValues& values) const { return margin.evaluate(values) >= 0; }
  bool always() const { return margin.min() >= 0; }
  bool never() const { return margin.max() < 0; }
};

inline Condition operator!(const Condition& a) { return {-a.margin - 1}; }
inline Condition operator&(const Condition& a, const Condition& b) {
  if (a.always()) return b;
  return b.always() ? a : Condition{min(a.margin, b.margin)};
}
inline Condition operator|(const Condition& a, const Condition& b) { return !((!a) & (!b)); }
inline Condition at_least(const Size& a, const Size& b) { return {a - b}; }
inline Condition at_most(const Size& a, const Size& b) { return {b - a}; }
inline Condition equal(const Size& a, const Size& b) { return at_least(a, b) & at_most(a, b); }

// What a trace assumed of its sizes. Every call checks it.
struct Guard {
  Condition condition;
  std::string text;  // as the user should read it: "height % 8 == 0"
};

// `size` with `value` in the symbol's place.
Size substitute(const Size& size, const Symbol& symbol, const Size& value);

inline bool divisible(const Size& a, const Size& b) { return exact_div(a, b).has_value(); }
inline Size round_up(const Size& a, const Size& b) { return ceil_div(a, b) * b; }

}  // namespace ingot
