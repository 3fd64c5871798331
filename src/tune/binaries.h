// Compiles many kernels side by side.
#pragma once

#include <thread>

#include "plan/plan.h"
#include "target/target.h"
#include "tune/tune.h"

namespace ingot::tune {

// Gives each kernel its binary. Equal sources are compiled once.
void compile_all(const std::vector<plan::Kernel*>& kernels, const Target& target, const std::string& stage,
                 const Options& options);

// Compiles them into the cache, in order, for as long as the result lives.
[[nodiscard]] std::jthread compile_meanwhile(std::vector<plan::Kernel> kernels, const Target& target);

}  // namespace ingot::tune
