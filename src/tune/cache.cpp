#include "tune/cache.h"

#include <filesystem>

#include "base/paths.h"
#include "ingot/error.h"
#include "plan/checksum.h"
#include "plan/disk.h"

namespace ingot::tune {
namespace {

std::filesystem::path path_of(const std::string& shelf, const std::string& key) {
  return std::filesystem::path(cache_directory()) / shelf / plan::checksum(key);
}

// An entry starts with this. It covers the key too, so neither damage nor a clash of names goes unnoticed.
std::string seal(const std::string& key, std::string_view value) {
  return plan::checksum(std::string(value) + key);
}

}  // namespace

std::optional<std::string> cache_get(const std::string& shelf, const std::string& key) {
  try {
    const plan::FileBytes file = plan::read_bytes(path_of(shelf, key));
    const std::string_view value = file.bytes.substr(std::min<size_t>(file.bytes.size(), 16));
    return file.bytes.starts_with(seal(key, value)) ? std::optional<std::string>(value) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

void cache_put(const std::string& shelf, const std::string& key, const std::string& value) {
  const std::filesystem::path path = path_of(shelf, key);
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  try {
    plan::replace_file(path, {seal(key, value), value});
  } catch (const Error&) {
    return;  // the next compile does the work again
  }
}

}  // namespace ingot::tune
