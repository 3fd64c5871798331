#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ingot {

// A named dimension and its inclusive range. The name is an identifier.
struct Symbol {
  std::string name;
  int64_t min = 0, max = 0;
  bool operator==(const Symbol&) const = default;
};

using SymbolValues = std::map<std::string, int64_t, std::less<>>;

// An integer expression over bounded symbols, such as `77*batch` or `(h + 1)//2`.
// It is kept in a canonical form: `==` means "provably equal", and `!=` only "not provably equal".
class Size {
 public:
  Size(int64_t value = 0) : constant_(value) {}  // NOLINT(google-explicit-constructor)
  explicit Size(const Symbol& symbol);

  bool is_constant() const { return terms_ == nullptr; }
  int64_t constant() const;  // throws unless is_constant()
  int64_t evaluate(const SymbolValues& values) const;
  // Bounds over the symbols' ranges. They always hold, and may not be reached.
  int64_t min() const;
  int64_t max() const;
  std::vector<Symbol> symbols() const;

  bool operator==(const Size& other) const;

 private:
  friend struct SizeAlgebra;
  struct Terms;
  int64_t constant_ = 0;
  std::shared_ptr<const Terms> terms_;
};

Size operator+(const Size& a, const Size& b);
Size operator-(const Size& a, const Size& b);
Size operator-(const Size& a);
Size operator*(const Size& a, const Size& b);
Size floor_div(const Size& a, const Size& b);
Size ceil_div(const Size& a, const Size& b);
Size mod(const Size& a, const Size& b);  // takes the sign of b, as in Python
Size min(const Size& a, const Size& b);
Size max(const Size& a, const Size& b);
// The q with a == q*b, where one can be shown to exist.
std::optional<Size> exact_div(const Size& a, const Size& b);

// Python's syntax: integers, symbols, + - * // %, parentheses, min(a, b) and max(a, b).
std::string to_string(const Size& size);
Size parse_size(std::string_view text, const std::vector<Symbol>& symbols);

using Shape = std::vector<Size>;
Size product(const Shape& shape);
std::string to_string(const Shape& shape);  // "[batch, 77, 768]"

}  // namespace ingot
