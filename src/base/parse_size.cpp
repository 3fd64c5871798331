#include <cctype>
#include <charconv>

#include "base/format.h"
#include "ingot/size.h"

namespace ingot {
namespace {

class Parser {
 public:
  Parser(std::string_view text, const std::vector<Symbol>& symbols)
      : text_(text), rest_(text), symbols_(symbols) {}

  Size whole() {
    Size size = sum();
    skip_spaces();
    if (!rest_.empty()) refuse("an operator");
    return size;
  }

 private:
  static constexpr int kMaxDepth = 100;

  [[noreturn]] void refuse(std::string_view expected) const {
    fail(ErrorKind::Compile, "cannot read the size '{}': expected {} at '{}'", text_, expected, rest_);
  }

  void skip_spaces() {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
  }

  bool take(std::string_view token) {
    skip_spaces();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  Size sum_before(std::string_view token) {
    Size size = sum();
    if (!take(token)) refuse(token);
    return size;
  }

  Size sum() {
    for (Size size = term();;) {
      if (take("+")) {
        size = size + term();
      } else if (take("-")) {
        size = size - term();
      } else {
        return size;
      }
    }
  }

  Size term() {
    for (Size size = factor();;) {
      if (take("*")) {
        size = size * factor();
      } else if (take("//")) {
        size = floor_div(size, factor());
      } else if (take("%")) {
        size = mod(size, factor());
      } else {
        return size;
      }
    }
  }

  Size factor() {
    if (++depth_ > kMaxDepth) refuse("less nesting");
    Size size = unguarded_factor();
    --depth_;
    return size;
  }

  Size unguarded_factor() {
    if (take("-")) return -factor();
    if (take("(")) return sum_before(")");
    if (const bool is_min = take("min("); is_min || take("max(")) {
      const Size a = sum_before(","), b = sum_before(")");
      return is_min ? min(a, b) : max(a, b);
    }
    const auto is_in_word = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
    const size_t length = std::ranges::find_if_not(rest_, is_in_word) - rest_.begin();
    const std::string_view word = rest_.substr(0, length);
    for (const Symbol& symbol : symbols_) {
      if (symbol.name == word && take(word)) return Size(symbol);
    }
    int64_t value = 0;
    const auto [end, status] = std::from_chars(word.data(), word.data() + length, value);
    if (status != std::errc{} || end != word.data() + length) refuse("a number or a known dimension");
    take(word);
    return value;
  }

  std::string_view text_, rest_;
  const std::vector<Symbol>& symbols_;
  int depth_ = 0;
};

}  // namespace

Size parse_size(std::string_view text, const std::vector<Symbol>& symbols) {
  return Parser(text, symbols).whole();
}

}  // namespace ingot
