#pragma once

#include <future>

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
bool gains_from_graph(const LoadedPlan& loaded, size_t launches);

// The graphs of the shapes that keep coming. A graph saves the host a launch for each kernel, but takes
// several runs' time to build. So a call never waits for one, and a shape that is rare never gets one.
class GraphCache {
 public:
  static constexpr size_t kMostGraphs = 128;

  explicit GraphCache(const LoadedPlan& loaded) : loaded_(loaded) {}
  ~GraphCache() { clear(); }

  // Null if the call must launch its kernels one by one.
  LaunchGraph* find(const SymbolValues& symbols);
  // After such a call. Once the shape has come often enough, its graph is built on the addresses that
  // `bindings` gives.
  void note_miss(const SymbolValues& symbols, const std::function<gpu::Bindings()>& bindings);
  void clear();

 private:
  struct Entry {
    std::unique_ptr<LaunchGraph> graph;  // null if it could not be built
    uint64_t last_call = 0;
  };
  struct Sighting {
    size_t hash = 0;
    uint64_t last_call = 0;
    int streak = 0;  // of calls that came soon after one another
  };

  int streak_of(const SymbolValues& symbols);
  void take_built();

  const LoadedPlan& loaded_;
  uint64_t calls_ = 0;
  std::map<SymbolValues, Entry> entries_;
  std::vector<Sighting> sightings_;  // by a hash of the shape; one that collides replaces the other
  SymbolValues building_;
  std::future<std::unique_ptr<LaunchGraph>> built_;
};

}  // namespace ingot::runtime
