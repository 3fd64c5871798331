// Timing kernels on a GPU.
#pragma once

#include "codegen/render/render.h"
#include "gpu/binder.h"

namespace ingot::tune {

// Device memory to time kernels on. Zeros would draw less power, and so run faster than real data.
class Noise {
 public:
  explicit Noise(gpu::Device& device) : device_(device) {}

  // Floats of either sign between 1/8 and 1/2, or else ones.
  gpu::Memory buffer(DType dtype, int64_t bytes);

 private:
  gpu::Device& device_;
  std::map<DType, gpu::Memory> patterns_;
};

// Times candidates as a model runs them: in a chain of dependent launches, with weights that are not in L2.
class KernelTimer {
 public:
  KernelTimer(gpu::Device& device, const codegen::Program& program);

  // Seconds for one launch of each. They must have binaries. Throws if their results disagree.
  std::vector<double> run(const codegen::Step& step, const codegen::Variant& variant,
                          const std::vector<codegen::Rendered>& candidates);

 private:
  void upload(const codegen::Content& content, const SymbolValues& symbols, const gpu::Bindings& bindings);
  std::vector<float> sample_result(const codegen::View& result, const SymbolValues& symbols,
                                   const gpu::Bindings& bindings);

  gpu::Device& device_;
  const codegen::Program& program_;
  gpu::Memory flush_, error_word_;  // noise may overflow, which nobody reads there
  Noise noise_;
  // The ranges of one step share their buffers, and many of their kernels.
  const codegen::Step* step_ = nullptr;
  std::map<int, gpu::Memory> memory_;
  std::map<std::string, gpu::Function> functions_;  // by source
};

// One variant of a step of the run, with each kernel that may serve it.
struct Finalists {
  const codegen::Variant* variant;
  size_t untimed = 0;  // the kernel that would serve without a GPU, or else the first
  std::vector<codegen::Rendered>
      kernels;  // the same candidates, in the same order, for all variants of one key
};

// In a short run a kernel's worth depends on its neighbours: the fastest one alone may leave the next no room
// to start early. So the candidates that did best alone are timed again, in the whole run.
// For each of the `open` variants in turn, times the run with each of its kernels. Returns the best by key.
// `run` is in order, and its kernels have binaries.
std::map<std::string, size_t> choose_in_run(gpu::Device& device, const codegen::Program& program,
                                            const std::vector<Finalists>& run,
                                            const std::vector<const codegen::Variant*>& open);

}  // namespace ingot::tune
