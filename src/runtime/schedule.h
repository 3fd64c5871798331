#pragma once

#include "runtime/executor.h"
#include "runtime/program.h"

namespace ingot::runtime {

// The launches of one shape, bound. Kernels work on the caller's own tensors where they can. A graph bakes in
// addresses, so each call updates those of its launches whose tensors have moved. The GPU idles until the
// first launch arrives, so a long run goes in legs, and the host sends the later ones while the first works.
class Schedule {
 public:
  // `bindings` has every port in the arena, which starts at `arena`.
  Schedule(const Program& program, gpu::Bindings bindings, gpu::Address arena, bool may_use_graph);

  const SymbolValues& symbols() const { return bindings_.symbols; }
  void enqueue(const Call& call, bool poison);

 private:
  struct Rebound {
    size_t position;  // in its leg
    const plan::Launch* launch;
    gpu::BoundLaunch bound;
  };

  struct Leg {
    gpu::Executable graph;
    std::vector<Rebound> launches;  // those that use a lendable buffer; without a graph, all
  };

  void lend(const Call& call);
  void launch(gpu::Stream stream);

  const Program& program_;
  gpu::Bindings bindings_;  // of the latest call
  gpu::Address arena_;
  std::vector<Leg> legs_;
  std::vector<bool> lendable_;  // by buffer: a caller's tensor may stand in for it
};

}  // namespace ingot::runtime
