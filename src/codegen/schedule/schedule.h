// Passes that decide how steps use the GPU, and then where their buffers lie and what each waits for.
#pragma once

#include "codegen/steps/step.h"
#include "plan/plan.h"

namespace ingot::codegen {

void stream_weights(Program& program);
void split_keys(Program& program);
void split_ranges(Program& program);
void group_steps(Program& program);
void commit_states(Program& program);
void refine_ranges(Program& program);
void prefetch_weights(Program& program);
void alternate_directions(Program& program);

// Fills Plan::buffers and the sizes of the blocks.
void plan_memory(const Program& program, plan::Plan& plan);
// Places the Scratch buffers again, after a change to Plan::prepare.
void plan_scratch(plan::Plan& plan);
// For each step of the run, the fewest earlier steps that order all of its hazards. `places` is
// Plan::buffers.
std::vector<std::vector<size_t>> find_dependencies(const Program& program,
                                                   const std::vector<plan::Buffer>& places);

}  // namespace ingot::codegen
