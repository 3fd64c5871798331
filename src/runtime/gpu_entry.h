#pragma once

#include "runtime/executor.h"
#include "runtime/graph_cache.h"

namespace ingot::runtime {

// Launches one entry point in the memory of one context, and keeps the graphs that address that memory.
class GpuEntry {
 public:
  GpuEntry(const LoadedPlan& loaded, gpu::Address error_word, bool poison);

  void place(const Blocks& blocks);  // before the first run, and whenever the arena has moved
  // Null if the call must launch its kernels one by one.
  LaunchGraph* find_graph(const Call& call) { return graphs_.find(call.symbols); }
  // Gives the number of kernels that it launched one by one, which `note_direct` takes afterwards.
  size_t enqueue(const Call& call, LaunchGraph* graph);
  void note_direct(const Call& call, size_t launches);
  std::vector<Timing> profile(const Call& call);
  gpu::Resources resources() const;  // that its launches need, besides the blocks

 private:
  gpu::Address staging_for(int buffer);
  gpu::Bindings in_arena() const;
  void lend(const Call& call, const std::vector<bool>& lendable);
  size_t launch_directly(const Call& call);

  const LoadedPlan& loaded_;
  gpu::Device& device_;
  gpu::Address error_word_;
  bool poison_;
  Blocks blocks_;
  std::map<int, gpu::Memory> staged_;  // by buffer
  gpu::Bindings bindings_;             // with the ports where the latest call had them
  gpu::Binder binder_;
  gpu::BoundLaunch bound_;  // each direct launch in turn, so that a call allocates nothing
  GraphCache graphs_;
};

}  // namespace ingot::runtime
