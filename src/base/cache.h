#pragma once

#include <string>

namespace ingot {

// $INGOT_CACHE_DIR, else ingot/ under $XDG_CACHE_HOME or ~/.cache.
std::string cache_directory();

}  // namespace ingot
