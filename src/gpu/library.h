#pragma once

#include <string>

namespace ingot::gpu {

// Ingot's optional libraries lie beside the runtime. Once loaded, they stay.
std::string companion_path(const std::string& library);
void* load_companion(const std::string& library, const char* function);

}  // namespace ingot::gpu
