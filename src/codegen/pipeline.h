// The back end's stages before the tuner, and after it.
#pragma once

#include "codegen/steps/step.h"
#include "plan/plan.h"

namespace ingot::codegen {

// Sees the steps after each pass.
using Observer = std::function<void(const std::string& pass, const Program& program)>;

// Runs the passes over steps that have just been lowered. Without `optimizes` it runs only those that must.
void run_step_passes(Program& program, bool optimizes, const Observer& observe = nullptr);
// Places the buffers, finds the edges and renders each variant's chosen candidate, into a plan that has its
// ports and weights.
void write_plan(const Program& program, plan::Plan& plan);

}  // namespace ingot::codegen
