#include "base/cache.h"

#include <cstdlib>

namespace ingot {
namespace {

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

std::string cache_directory() {
  if (std::string chosen = environment("INGOT_CACHE_DIR"); !chosen.empty()) return chosen;
  const std::string base = environment("XDG_CACHE_HOME");
  return (base.empty() ? environment("HOME") + "/.cache" : base) + "/ingot";
}

}  // namespace ingot
