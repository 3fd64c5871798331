#pragma once

#include "codegen/program.h"
#include "gpu/device.h"

namespace ingot::tune {

struct Options {
  gpu::Device* timer = nullptr;  // with none, the table and the cost model decide
  int shortlist = 0;             // the most candidates that are timed for one problem; with 0, none is
  std::function<int(const std::vector<std::string>& names)> choose;  // overrides both
  std::function<void(const std::string& stage, int done, int total)> progress;
};

// Chooses and compiles a kernel for every variant of every step, and fills the plan's kernels and launches.
void choose_kernels(const codegen::Program& program, const Options& options, plan::Plan& plan);

}  // namespace ingot::tune
