// The last stage: steps become source and launches. No earlier stage sees either.
#pragma once

#include "codegen/render/writer.h"
#include "codegen/steps/step.h"

namespace ingot::codegen {

// Its errors name the step's layer.
Rendered render(const Step& step, const Variant& variant, const Candidate& candidate, const Hints& hints);
plan::Kernel render_strided_copy();
// Fills the plan's kernels, without their binaries, and its launches. `after` has for each step of the
// program the steps that it must follow.
void render_plan(const Program& program, const std::vector<std::vector<size_t>>& after, plan::Plan& plan);

}  // namespace ingot::codegen
