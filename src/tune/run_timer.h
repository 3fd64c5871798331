// In a short run a kernel's worth depends on its neighbours: the fastest one alone may leave the next no room
// to start early. So the candidates that did best alone are timed again, in the whole run.
#pragma once

#include "codegen/render/render.h"
#include "gpu/device.h"

namespace ingot::tune {

// One variant of a step of the run, with each kernel that may serve it.
struct Finalists {
  const codegen::Variant* variant;
  size_t untimed = 0;  // the kernel that would serve without a GPU, or else the first
  std::vector<codegen::Rendered>
      kernels;  // the same candidates, in the same order, for all variants of one key
};

// For each of the `open` variants in turn, times the run with each of its kernels. Returns the best by key.
// `run` is in order, and its kernels have binaries.
std::map<std::string, size_t> choose_in_run(gpu::Device& device, const codegen::Program& program,
                                            const std::vector<Finalists>& run,
                                            const std::vector<const codegen::Variant*>& open);

}  // namespace ingot::tune
