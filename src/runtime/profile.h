#pragma once

#include "runtime/executor.h"
#include "runtime/loaded_plan.h"

namespace ingot::runtime {

// What each launch adds to a run. The caller has the arena to itself, and `bindings` has every port in it.
std::vector<Timing> time_launches(const LoadedPlan& loaded, const Call& call, const gpu::Bindings& bindings);

}  // namespace ingot::runtime
