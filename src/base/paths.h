// Where Ingot's own files are.
#pragma once

#include <string>

namespace ingot {

// Ingot's optional libraries lie beside the runtime. Once loaded, they stay.
std::string companion_path(const std::string& library);
void* load_companion(const std::string& library, const char* function);

// $INGOT_CACHE_DIR, else ingot/ under $XDG_CACHE_HOME or ~/.cache.
std::string cache_directory();

}  // namespace ingot
