#pragma once

#include "runtime/device_weights.h"
#include "runtime/executor.h"
#include "runtime/graph_cache.h"
#include "runtime/staging.h"

namespace ingot::runtime {

// An arena, which other models may share, and the graphs that address it. Its calls take turns.
class GpuContext final : public Context {
 public:
  GpuContext(const LoadedPlan& loaded, DeviceWeights& weights, std::shared_ptr<Arena> arena, bool poison);
  ~GpuContext() override;
  GpuContext(const GpuContext&) = delete;
  GpuContext& operator=(const GpuContext&) = delete;

  void run(const Call& call) override;
  void synchronize() override;
  std::vector<Timing> profile(const Call& call) override;

 private:
  void reserve_arena();
  void report_earlier_faults();
  void run_in_capture(const Call& call);
  gpu::Bindings in_arena() const;
  void lend(const Call& call, const std::vector<bool>& lendable);
  // Without a graph it launches the kernels one by one, and gives their number.
  size_t enqueue(const Call& call, LaunchGraph* graph);
  size_t launch_directly(const Call& call);

  const LoadedPlan& loaded_;
  gpu::Device& device_;
  bool poison_;
  DeviceWeights& weights_;
  std::shared_ptr<Arena> arena_;
  gpu::Address arena_address_ = 0;  // as `bindings_` and the graphs have it
  FaultWord fault_;
  Staging staging_;
  gpu::Bindings bindings_;  // with the ports where the latest call had them
  gpu::Binder binder_;
  gpu::BoundLaunch bound_;  // each direct launch in turn, so that a call allocates nothing
  GraphCache graphs_;
};

}  // namespace ingot::runtime
