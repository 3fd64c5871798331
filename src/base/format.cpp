#define FMT_HEADER_ONLY
#include "base/format.h"

#include <fmt/format.h>

#include "base/lists.h"

namespace ingot {

std::string detail::vformat(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i > 0) text += separator;
    text += parts[i];
  }
  return text;
}

std::string to_string(const std::vector<int64_t>& values) {
  return "[" + join(transformed(values, [](int64_t value) { return std::to_string(value); }), ", ") + "]";
}

std::string to_string(const std::vector<int>& values) {
  return to_string(std::vector<int64_t>(values.begin(), values.end()));
}

}  // namespace ingot
