#pragma once

#include <string>

namespace ingot::gpu {

// A function from one of Ingot's optional libraries, which lie beside the runtime and stay loaded.
void* load_companion(const std::string& library, const char* function);

}  // namespace ingot::gpu
