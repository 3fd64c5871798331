// The kernel compilers: NVRTC for NVIDIA's GPUs, and for AMD's, hipRTC where ROCm is installed, else clang.
#pragma once

#include <string>
#include <vector>

#include "plan/plan.h"
#include "target/target.h"

namespace ingot::tune {

// Where to look for NVRTC before the loader's own search path. Python names NVIDIA's wheel here.
void set_nvrtc_path(const std::string& library);
std::string nvrtc_version();         // "NVRTC 13.0 (libnvrtc.so.13)"
std::string amd_compiler_version();  // "Debian clang version 22.1.8 (clang-22)"

// Each fills in the kernel's code, from the cache if it is there. Several threads may call them.
void compile_for_nvidia(plan::Kernel& kernel, const Target& target);
void compile_for_amd(plan::Kernel& kernel, const Target& target);

// The program ingot-nvrtc. Returns its exit status.
int run_nvrtc_helper(const std::vector<std::string>& arguments);

}  // namespace ingot::tune
