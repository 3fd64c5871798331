#pragma once

#include <string>

#include "plan/plan.h"

namespace ingot::tune {

void set_nvrtc_path(const std::string& library);
std::string nvrtc_version();  // "NVRTC 13.0 (libnvrtc.so.13)"

// The kernel's machine code, from the cache if it is there. Several threads may call it.
std::string compile_kernel(const plan::Kernel& kernel);

}  // namespace ingot::tune
