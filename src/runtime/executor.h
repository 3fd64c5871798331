#pragma once

#include <memory>
#include <span>

#include "gpu/device.h"
#include "ingot/view.h"
#include "plan/plan.h"
#include "runtime/arena.h"
#include "runtime/weight_value.h"

namespace ingot::runtime {

// Tensors that have passed the signature's checks, and the symbols that they give.
struct Call {
  std::span<const TensorView> inputs, outputs;
  SymbolValues symbols;
  gpu::Stream stream = nullptr;
  size_t entry = 0;
};

struct Timing {
  int launch = 0;  // in Plan::run
  double seconds = 0;
};

// All that runs change. Any thread may call it, once its executor has weights.
class Context {
 public:
  virtual ~Context() = default;

  virtual void run(const Call& call) = 0;
  // Gives the state its first values, after the runs so far. They have `settled` these of its dimensions.
  virtual void reset(const SymbolValues& settled, gpu::Stream stream) = 0;
  // The same for a new context. It waits, and stays out of any capture of the caller's.
  virtual void start() { reset({}, nullptr); }
  // Waits for every run so far, and reports a fault in any of them.
  virtual void synchronize() {}
  virtual bool has_fault() const { return false; }  // for `synchronize` to report; it does not wait
  // Each launch's share of a run. The call needs no outputs.
  virtual std::vector<Timing> profile(const Call& /*call*/) { return {}; }
};

// A model's plans and weights on one device. The plans outlive it, and it outlives its contexts.
class Executor {
 public:
  virtual ~Executor() = default;

  // For one caller at a time, while runs go on: each sees all the old weights or all the new. A failure keeps
  // the old. `values` holds every weight that the plan reads, and `changed` marks those that differ.
  virtual void set_weights(const std::vector<WeightValue>& values, const std::vector<bool>& changed) = 0;
  // `arena` is null on the CPU.
  virtual std::unique_ptr<Context> new_context(std::shared_ptr<Arena> arena) = 0;
};

std::unique_ptr<Executor> make_cpu_executor(std::span<const plan::Plan> plans);
std::unique_ptr<Executor> make_gpu_executor(std::span<const plan::Plan> plans,
                                            const std::shared_ptr<gpu::Device>& device, bool poison);

}  // namespace ingot::runtime
