#pragma once

#include <memory>
#include <span>

#include "gpu/device.h"
#include "ingot/view.h"
#include "plan/plan.h"
#include "runtime/arena.h"

namespace ingot::runtime {

// Tensors that have passed the signature's checks, and the symbols that they give.
struct Call {
  std::span<const TensorView> inputs, outputs;
  SymbolValues symbols;
  gpu::Stream stream = nullptr;
};

struct Timing {
  int launch = 0;  // in Plan::run
  double seconds = 0;
};

// Runs a plan on one device, for one caller at a time. The plan outlives it.
class Executor {
 public:
  virtual ~Executor() = default;

  // `values` holds every weight that the plan reads. `changed` marks those that differ from the last call's;
  // the first call, and one after a failure, disregards it.
  virtual void set_weights(const std::vector<HostTensor>& values, const std::vector<bool>& changed) = 0;
  virtual void run(const Call& call) = 0;
  // Waits for every run so far, and reports a fault in any of them.
  virtual void synchronize() {}
  // Each launch's share of a run. The call needs no outputs.
  virtual std::vector<Timing> profile(const Call& /*call*/) { return {}; }
};

std::unique_ptr<Executor> make_cpu_executor(const plan::Plan& plan);
std::unique_ptr<Executor> make_gpu_executor(const plan::Plan& plan, std::shared_ptr<gpu::Device> device,
                                            std::shared_ptr<Arena> arena, bool poison);

}  // namespace ingot::runtime
