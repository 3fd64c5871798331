// A Size is a polynomial with integer coefficients. Its variables, the atoms, are symbols and whatever does
// not reduce to a polynomial: quotients, minima and maxima.
#include "ingot/size.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "base/condition.h"
#include "base/format.h"
#include "base/lists.h"
#include "base/size_table.h"

namespace ingot {
namespace {

struct Range {
  int64_t min, max;
};

using Kind = SizeParts::Kind;

struct Atom {
  std::optional<Kind> kind;  // Quotient, Min or Max; empty for a symbol
  std::string text;          // canonical, so it also orders and identifies atoms
  Range range;
  Size a, b;
};

using Monomial = std::vector<std::shared_ptr<const Atom>>;  // sorted; empty for the constant term

bool atom_less(const std::shared_ptr<const Atom>& a, const std::shared_ptr<const Atom>& b) {
  return a->text < b->text;
}

struct MonomialLess {
  bool operator()(const Monomial& a, const Monomial& b) const {
    if (a.size() != b.size()) return a.size() > b.size();
    return std::lexicographical_compare(a.begin(), a.end(), b.begin(), b.end(), atom_less);
  }
};

using Polynomial = std::map<Monomial, int64_t, MonomialLess>;

// Bounds saturate: an overflow there must not turn a huge size into a small one.
int64_t saturate(__int128 value) {
  constexpr int64_t kLimit = std::numeric_limits<int64_t>::max();
  return static_cast<int64_t>(std::clamp<__int128>(value, -kLimit, kLimit));
}

int64_t checked(__int128 value) {
  if (value != static_cast<int64_t>(value)) fail(ErrorKind::Compile, "a size does not fit in 64 bits");
  return static_cast<int64_t>(value);
}

__int128 wide(int64_t value) { return value; }

int64_t floor_quotient(int64_t a, int64_t b) {
  if (b == 0) fail(ErrorKind::Input, "a size is divided by zero");
  return checked(wide(a) / b - (wide(a) % b != 0 && (a < 0) != (b < 0) ? 1 : 0));
}

// Products multiply terms and remainders double the text, so a short expression in a file could take for
// ever.
constexpr size_t kMostExpandedTerms = 4096, kLongestText = 16384;

[[noreturn]] void refuse_complexity() {
  fail(ErrorKind::Compile, "a size is too complex an expression; make some of its dimensions static");
}

void check_complexity(const Polynomial& polynomial) {
  size_t terms = 0;  // that `bounds` makes
  for (const auto& term : polynomial) terms += size_t{1} << std::min<size_t>(term.first.size(), 32);
  if (terms > kMostExpandedTerms) refuse_complexity();
}

Polynomial multiply(const Polynomial& a, const Polynomial& b) {
  if (a.size() * b.size() > kMostExpandedTerms) refuse_complexity();
  Polynomial result;
  for (const auto& [left, x] : a) {
    for (const auto& [right, y] : b) {
      Monomial both;
      std::merge(left.begin(), left.end(), right.begin(), right.end(), std::back_inserter(both), atom_less);
      int64_t& coefficient = result[both];
      coefficient = checked(coefficient + wide(x) * y);
    }
  }
  return result;
}

// Writes each atom as its minimum plus a rest that is not negative, which shows `batch*seq - seq >= 0`.
Range bounds(const Polynomial& polynomial) {
  Polynomial shifted;
  for (const auto& [monomial, coefficient] : polynomial) {
    for (size_t kept = 0; kept < (size_t{1} << monomial.size()); ++kept) {
      Monomial rests;
      int64_t factor = coefficient;
      for (size_t i = 0; i < monomial.size(); ++i) {
        if ((kept >> i & 1) != 0) {
          rests.push_back(monomial[i]);
        } else {
          factor = saturate(wide(factor) * monomial[i]->range.min);
        }
      }
      shifted[rests] = saturate(wide(shifted[rests]) + factor);
    }
  }
  __int128 low = 0, high = 0;
  for (const auto& [rests, coefficient] : shifted) {
    int64_t extreme = coefficient;
    for (const auto& atom : rests)
      extreme = saturate(wide(extreme) * saturate(wide(atom->range.max) - atom->range.min));
    low += rests.empty() ? extreme : std::min<int64_t>(extreme, 0);
    high += rests.empty() ? extreme : std::max<int64_t>(extreme, 0);
  }
  return {saturate(low), saturate(high)};
}

std::string print(const Polynomial& polynomial) {
  std::string text;
  for (const auto& [monomial, coefficient] : polynomial) {
    if (text.empty()) {
      text = coefficient < 0 ? "-" : "";
    } else {
      text += coefficient < 0 ? " - " : " + ";
    }
    std::vector<std::string> factors;
    if (std::abs(coefficient) != 1 || monomial.empty())
      factors.push_back(std::to_string(std::abs(coefficient)));
    const bool alone = monomial.size() == 1 && coefficient == 1;
    for (const auto& atom : monomial) {
      factors.push_back(atom->kind == Kind::Quotient && !alone ? "(" + atom->text + ")" : atom->text);
    }
    text += join(factors, "*");
  }
  return text;
}

}  // namespace

struct Size::Terms {
  Polynomial polynomial;
  Range range;
  std::string text;
};

struct SizeAlgebra {
  static Polynomial expand(const Size& size) {
    if (size.terms_) return size.terms_->polynomial;
    return size.constant_ == 0 ? Polynomial{} : Polynomial{{Monomial{}, size.constant_}};
  }

  static Size make(Polynomial polynomial) {
    std::erase_if(polynomial, [](const auto& term) { return term.second == 0; });
    if (polynomial.empty()) return 0;
    if (polynomial.begin()->first.empty()) return polynomial.begin()->second;
    check_complexity(polynomial);
    const Range range = bounds(polynomial);
    std::string text = print(polynomial);
    if (text.size() > kLongestText) refuse_complexity();
    Size size;
    size.terms_ = std::make_shared<Size::Terms>(Size::Terms{std::move(polynomial), range, std::move(text)});
    return size;
  }

  static Size make(Atom atom) {
    if (atom.range.min == atom.range.max) return atom.range.min;
    return make(Polynomial{{Monomial{std::make_shared<const Atom>(std::move(atom))}, 1}});
  }

  static std::string text(const Size& size) {
    return size.terms_ ? size.terms_->text : std::to_string(size.constant_);
  }
};

namespace {

std::string operand_text(const Size& size) {
  const std::string text = to_string(size);
  return text.find_first_of(" */-") == std::string::npos ? text : "(" + text + ")";
}

Size quotient_atom(const Size& a, const Size& b) {
  const int64_t magnitude = std::max(std::abs(a.min()), std::abs(a.max()));
  Range range{a.min() >= 0 && b.min() >= 0 ? 0 : -magnitude, magnitude};
  if (b.min() > 0) {
    range = {std::min(floor_quotient(a.min(), b.min()), floor_quotient(a.min(), b.max())),
             std::max(floor_quotient(a.max(), b.min()), floor_quotient(a.max(), b.max()))};
  }
  return SizeAlgebra::make(Atom{Kind::Quotient, operand_text(a) + "//" + operand_text(b), range, a, b});
}

// Takes whole multiples of the divisor out, so that equal quotients have one spelling.
Size divide_by_constant(const Size& a, int64_t divisor) {
  Polynomial whole, rest;
  int64_t common = divisor;
  for (const auto& [monomial, coefficient] : SizeAlgebra::expand(a)) {
    whole[monomial] = floor_quotient(coefficient, divisor);
    const int64_t remainder = coefficient - whole[monomial] * divisor;
    if (remainder != 0) rest[monomial] = remainder;
    if (!monomial.empty()) common = std::gcd(common, remainder);
  }
  for (auto& term : rest) term.second /= common;
  divisor /= common;
  const Size outside = SizeAlgebra::make(whole), inside = SizeAlgebra::make(rest);
  if (inside.is_constant()) return outside + inside.constant() / divisor;

  // (x//c + y)//d is (x + c*y)//(c*d).
  for (const auto& [monomial, coefficient] : rest) {
    if (coefficient != 1 || monomial.size() != 1) continue;
    const Atom& atom = *monomial.front();
    if (atom.kind != Kind::Quotient || !atom.b.is_constant()) continue;
    const Size others = inside - SizeAlgebra::make(atom);
    return outside + floor_div(atom.a + atom.b * others, atom.b * divisor);
  }
  return outside + quotient_atom(inside, divisor);
}

// Writes x//c as (x - remainder)/c, which shows `2*((h + 1)//2) - h >= 0`. Without that, the size after each
// layer with "same" padding would hold the size before it several times.
Range bounds_by_remainders(const Size& size) {
  constexpr int64_t kSmall = 1 << 20;  // so that nothing below overflows
  const auto is_quotient = [](const Monomial& monomial) {
    return monomial.size() == 1 && monomial[0]->kind == Kind::Quotient && monomial[0]->b.is_constant() &&
           monomial[0]->b.constant() <= kSmall;
  };
  const Polynomial polynomial = SizeAlgebra::expand(size);
  int64_t scale = 1;
  for (const auto& [monomial, coefficient] : polynomial) {
    if (is_quotient(monomial)) scale = std::lcm(scale, monomial[0]->b.constant());
    if (scale > kSmall || coefficient > kSmall || coefficient < -kSmall) return {size.min(), size.max()};
  }
  Size scaled = 0;
  int64_t below = 0, above = 0;  // what the remainders can take or add
  for (const auto& [monomial, coefficient] : polynomial) {
    if (is_quotient(monomial)) {
      const int64_t divisor = monomial[0]->b.constant(), factor = coefficient * (scale / divisor);
      scaled = scaled + monomial[0]->a * factor;
      (factor > 0 ? below : above) += std::abs(factor) * (divisor - 1);
    } else {
      scaled = scaled + SizeAlgebra::make(Polynomial{{monomial, coefficient * scale}});
    }
  }
  if (std::max(-scaled.min(), scaled.max()) > kSmall * kSmall) return {size.min(), size.max()};
  return {std::max(size.min(), -floor_quotient(below - scaled.min(), scale)),
          std::min(size.max(), floor_quotient(scaled.max() + above, scale))};
}

Size extremum(Kind kind, Size a, Size b) {
  const bool is_min = kind == Kind::Min;
  const Range difference = bounds_by_remainders(a - b);
  if (difference.min >= 0) return is_min ? b : a;
  if (difference.max <= 0) return is_min ? a : b;
  if (to_string(b) < to_string(a)) std::swap(a, b);
  const Range range = is_min ? Range{std::min(a.min(), b.min()), std::min(a.max(), b.max())}
                             : Range{std::max(a.min(), b.min()), std::max(a.max(), b.max())};
  return SizeAlgebra::make(Atom{kind, formatted("{}({}, {})", is_min ? "min" : "max", a, b), range, a, b});
}

int64_t evaluate_atom(const Atom& atom, const SymbolValues& values) {
  if (atom.kind) return combine(*atom.kind, atom.a.evaluate(values), atom.b.evaluate(values));
  const auto found = values.find(atom.text);
  if (found == values.end()) fail(ErrorKind::Input, "dimension '{}' has no value", atom.text);
  return found->second;
}

}  // namespace

Size::Size(const Symbol& symbol) {
  const auto is_word = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  const std::string& name = symbol.name;
  if (name.empty() || (name[0] >= '0' && name[0] <= '9') || !std::ranges::all_of(name, is_word)) {
    fail(ErrorKind::Compile, "'{}' cannot name a dimension; use letters, digits and underscores", name);
  }
  if (symbol.min < 0 || symbol.min > symbol.max) {
    fail(ErrorKind::Compile, "dimension '{}' has the range {} to {}; it needs 0 <= min <= max", name,
         symbol.min, symbol.max);
  }
  *this = SizeAlgebra::make(Atom{std::nullopt, name, {symbol.min, symbol.max}, 0, 0});
}

int64_t Size::constant() const {
  if (terms_) fail(ErrorKind::Compile, "size {} is dynamic where a fixed size is needed", *this);
  return constant_;
}

int64_t Size::evaluate(const SymbolValues& values) const {
  if (!terms_) return constant_;
  int64_t sum = 0;
  for (const auto& [monomial, coefficient] : terms_->polynomial) {
    int64_t term = coefficient;
    for (const auto& atom : monomial) term = checked(wide(term) * evaluate_atom(*atom, values));
    sum = checked(wide(sum) + term);
  }
  return sum;
}

int64_t Size::min() const { return terms_ ? terms_->range.min : constant_; }
int64_t Size::max() const { return terms_ ? terms_->range.max : constant_; }

std::vector<Symbol> Size::symbols() const {
  std::vector<Symbol> found;
  const auto add = [&](const Symbol& symbol) {
    if (!contains(found, symbol)) found.push_back(symbol);
  };
  for (const auto& term : SizeAlgebra::expand(*this)) {
    for (const auto& atom : term.first) {
      if (!atom->kind) add({atom->text, atom->range.min, atom->range.max});
      for (const Symbol& symbol : atom->a.symbols()) add(symbol);
      for (const Symbol& symbol : atom->b.symbols()) add(symbol);
    }
  }
  return found;
}

bool Size::operator==(const Size& other) const {
  if (terms_ && other.terms_) return terms_->text == other.terms_->text;
  return !terms_ && !other.terms_ && constant_ == other.constant_;
}

Size operator+(const Size& a, const Size& b) {
  if (a.is_constant() && b.is_constant()) return checked(wide(a.constant()) + b.constant());
  if (a == 0 || b == 0) return a == 0 ? b : a;
  Polynomial sum = SizeAlgebra::expand(a);
  for (const auto& [monomial, coefficient] : SizeAlgebra::expand(b)) {
    sum[monomial] = checked(wide(sum[monomial]) + coefficient);
  }
  return SizeAlgebra::make(std::move(sum));
}

Size operator*(const Size& a, const Size& b) {
  if (a.is_constant() && b.is_constant()) return checked(wide(a.constant()) * b.constant());
  if (a == 1 || b == 1) return a == 1 ? b : a;
  return SizeAlgebra::make(multiply(SizeAlgebra::expand(a), SizeAlgebra::expand(b)));
}

Size operator-(const Size& a) { return a * -1; }
Size operator-(const Size& a, const Size& b) { return a + -b; }

// Long division, by leading terms.
std::optional<Size> exact_div(const Size& a, const Size& b) {
  if (b == 0) return std::nullopt;
  if (a.is_constant() && b.is_constant()) {
    if (wide(a.constant()) % b.constant() != 0) return std::nullopt;
    return floor_quotient(a.constant(), b.constant());
  }
  const auto [lead, scale] = *SizeAlgebra::expand(b).begin();
  Size quotient = 0;
  for (Size rest = a; rest != 0;) {
    const auto [monomial, coefficient] = *SizeAlgebra::expand(rest).begin();
    if (coefficient % scale != 0 ||
        !std::includes(monomial.begin(), monomial.end(), lead.begin(), lead.end(), atom_less)) {
      return std::nullopt;
    }
    Monomial left;
    std::set_difference(monomial.begin(), monomial.end(), lead.begin(), lead.end(), std::back_inserter(left),
                        atom_less);
    const Size term = SizeAlgebra::make(Polynomial{{left, coefficient / scale}});
    quotient = quotient + term;
    rest = rest - term * b;
  }
  return quotient;
}

Size floor_div(const Size& a, const Size& b) {
  if (b == 0 || (a.is_constant() && b.is_constant())) return floor_quotient(a.min(), b.constant());
  if (const auto exact = exact_div(a, b)) return *exact;
  if (b.max() < 0) return floor_div(-a, -b);
  return b.is_constant() ? divide_by_constant(a, b.constant()) : quotient_atom(a, b);
}

Size ceil_div(const Size& a, const Size& b) {
  if (const auto exact = exact_div(a, b)) return *exact;
  return b.min() > 0 ? floor_div(a + b - 1, b) : -floor_div(-a, b);
}

Size mod(const Size& a, const Size& b) { return a - b * floor_div(a, b); }
Size min(const Size& a, const Size& b) { return extremum(Kind::Min, a, b); }
Size max(const Size& a, const Size& b) { return extremum(Kind::Max, a, b); }

Size substitute(const Size& size, const Symbol& symbol, const Size& value) {
  const auto of_atom = [&](const Atom& atom) {
    if (!atom.kind) return atom.text == symbol.name ? value : SizeAlgebra::make(atom);
    const Size a = substitute(atom.a, symbol, value), b = substitute(atom.b, symbol, value);
    return atom.kind == Kind::Quotient ? floor_div(a, b) : extremum(*atom.kind, a, b);
  };
  Size sum = 0;
  for (const auto& [monomial, coefficient] : SizeAlgebra::expand(size)) {
    Size term = coefficient;
    for (const auto& atom : monomial) term = term * of_atom(*atom);
    sum = sum + term;
  }
  return sum;
}

std::optional<SizeParts> parts_of(const Size& size) {
  if (size.is_constant()) return std::nullopt;
  const auto [monomial, coefficient] = *SizeAlgebra::expand(size).begin();
  const Size first = SizeAlgebra::make(Polynomial{{monomial, coefficient}});
  if (first != size) return SizeParts{Kind::Sum, first, size - first};
  const Atom& atom = *monomial.front();
  const Size factor = SizeAlgebra::make(atom);
  if (factor != size) return SizeParts{Kind::Product, factor, exact_div(size, factor).value()};
  return atom.kind ? std::optional(SizeParts{*atom.kind, atom.a, atom.b}) : std::nullopt;
}

int64_t combine(SizeParts::Kind kind, int64_t a, int64_t b) {
  switch (kind) {
    case Kind::Sum: return checked(wide(a) + b);
    case Kind::Product: return checked(wide(a) * b);
    case Kind::Quotient: return floor_quotient(a, b);
    case Kind::Min: return std::min(a, b);
    case Kind::Max: break;
  }
  return std::max(a, b);
}

Size product(const Shape& shape) {
  Size result = 1;
  for (const Size& size : shape) result = result * size;
  return result;
}

std::string to_string(const Size& size) { return SizeAlgebra::text(size); }

std::string to_string(const Shape& shape) {
  return "[" + join(transformed(shape, SizeAlgebra::text), ", ") + "]";
}

}  // namespace ingot
