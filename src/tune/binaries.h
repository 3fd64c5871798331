// Compiles many kernels side by side.
#pragma once

#include <thread>

#include "codegen/machine.h"
#include "plan/plan.h"
#include "tune/tune.h"

namespace ingot::tune {

// Gives each kernel its binary. Equal sources are compiled once.
void compile_all(const std::vector<plan::Kernel*>& kernels, const codegen::Machine& machine,
                 const std::string& stage, const Options& options);

// Compiles them into the cache, in order, for as long as the result lives.
[[nodiscard]] std::jthread compile_meanwhile(std::vector<plan::Kernel> kernels,
                                             const codegen::Machine& machine);

}  // namespace ingot::tune
