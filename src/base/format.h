#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

#include "ingot/error.h"

namespace ingot {

std::string to_string(const std::vector<int64_t>& values);  // "[2, 3]"
std::string to_string(const std::vector<int>& values);
std::string join(const std::vector<std::string>& parts, std::string_view separator);

namespace detail {

// The only place that instantiates fmt's formatting, which keeps every other file quick to compile.
std::string vformat(fmt::string_view pattern, fmt::format_args arguments);

template <class T>
decltype(auto) printable(const T& value) {
  if constexpr (!std::is_arithmetic_v<T> && requires { to_string(value); }) {
    return to_string(value);
  } else {
    return (value);
  }
}

template <class... Args>
using Pattern = fmt::format_string<decltype(printable(std::declval<const Args&>()))...>;

}  // namespace detail

// fmt::format, which also takes whatever has a `to_string`.
template <class... Args>
std::string formatted(detail::Pattern<Args...> pattern, const Args&... arguments) {
  return [&](const auto&... values) {
#if FMT_VERSION >= 100000
    return detail::vformat(pattern.get(), fmt::make_format_args(values...));
#else
    return detail::vformat(pattern, fmt::make_format_args(values...));
#endif
  }(detail::printable(arguments)...);
}

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, detail::Pattern<Args...> pattern, const Args&... arguments) {
  throw Error(kind, formatted<Args...>(pattern, arguments...));
}

}  // namespace ingot
