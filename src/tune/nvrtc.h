#pragma once

#include <string>
#include <vector>

#include "plan/plan.h"
#include "target/target.h"

namespace ingot::tune {

void set_nvrtc_path(const std::string& library);
std::string nvrtc_version();  // "NVRTC 13.0 (libnvrtc.so.13)"

// Fills in the kernel's code, from the cache if it is there. Several threads may call it.
void compile_for_nvidia(plan::Kernel& kernel, const Target& target);

// The program ingot-nvrtc. Returns its exit status.
int run_nvrtc_helper(const std::vector<std::string>& arguments);

}  // namespace ingot::tune
