#define FMT_HEADER_ONLY
#include "base/format.h"

#include <fmt/ranges.h>

namespace ingot {

std::string detail::vformat(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  return fmt::to_string(fmt::join(parts, fmt::string_view(separator)));
}

std::string to_string(const std::vector<int64_t>& values) {
  return fmt::format("[{}]", fmt::join(values, ", "));
}

std::string to_string(const std::vector<int>& values) { return fmt::format("[{}]", fmt::join(values, ", ")); }

}  // namespace ingot
