#pragma once

#include "plan/plan.h"

namespace ingot::plan {

// Checks every index and every buffer's place, so that the runtime can rely on them.
void validate(const Plan& plan);

}  // namespace ingot::plan
