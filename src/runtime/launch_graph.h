#pragma once

#include "runtime/loaded_plan.h"

namespace ingot::runtime {

// The launches of one shape as a graph. A graph bakes in addresses, so each call updates those of its
// launches whose tensors have moved.
class LaunchGraph {
 public:
  // `bindings` has every port in the arena.
  LaunchGraph(const LoadedPlan& loaded, const SymbolValues& symbols, const gpu::Bindings& bindings);

  // By buffer: whether a caller's tensor may stand in for it.
  const std::vector<bool>& lendable() const { return lendable_; }
  void launch(gpu::Binder& binder, const gpu::Bindings& bindings, gpu::Stream stream);

 private:
  struct Movable {
    size_t position;  // in the graph
    const plan::Launch* launch;
    gpu::BoundLaunch bound;
    std::vector<gpu::Reference> references;  // to lendable buffers
    bool has_moved = false;                  // and the graph has not heard of it yet
  };

  const LoadedPlan& loaded_;
  gpu::Executable graph_;
  std::vector<Movable> movable_;
  std::vector<bool> lendable_;
};

// Whether a run of so many launches is better off as a graph.
bool gains_from_graph(const plan::Plan& plan, size_t launches);

}  // namespace ingot::runtime
