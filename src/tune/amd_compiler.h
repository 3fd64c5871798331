// Compiles for AMD's GPUs: with hipRTC where ROCm is installed, else with clang.
#pragma once

#include <string>

#include "plan/plan.h"
#include "target/target.h"

namespace ingot::tune {

std::string amd_compiler_version();  // "Debian clang version 22.1.8 (clang-22)"

// Fills in the kernel's code object, from the cache if it is there. Several threads may call it.
void compile_for_amd(plan::Kernel& kernel, const Target& target);

}  // namespace ingot::tune
