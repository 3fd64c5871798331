#pragma once

#include <string>
#include <vector>

#include "plan/plan.h"

namespace ingot::tune {

void set_nvrtc_path(const std::string& library);
std::string nvrtc_version();  // "NVRTC 13.0 (libnvrtc.so.13)"

// Fills in the kernel's code, for sm_90 or sm_80, from the cache if it is there. Several threads may call it.
void compile_kernel(plan::Kernel& kernel, bool is_hopper);

// The program ingot-nvrtc. Returns its exit status.
int run_nvrtc_helper(const std::vector<std::string>& arguments);

}  // namespace ingot::tune
