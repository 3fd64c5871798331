#pragma once

#include "codegen/render/render.h"
#include "gpu/binder.h"
#include "tune/noise.h"

namespace ingot::tune {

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

}  // namespace ingot::tune
