#pragma once

#include "codegen/steps/step.h"
#include "gpu/device.h"

namespace ingot::tune {

struct Options {
  gpu::Device* timer = nullptr;  // with none, the table and the cost model decide
  int shortlist = 0;             // the most candidates that are timed for one key; with 0, none is
  std::function<int(const std::vector<std::string>& names)> choose;  // overrides both
  std::function<void(const std::string& stage, int done, int total)> progress;
};

// Sets Variant::chosen throughout. Nothing is timed at sizes that break the model's guards.
void choose_candidates(codegen::Program& program, const std::vector<Guard>& guards, const Options& options);

}  // namespace ingot::tune
