#pragma once

#include <future>

#include "runtime/launch_graph.h"

namespace ingot::runtime {

// The graphs of the shapes that keep coming. A graph saves the host a launch for each kernel, but takes
// several runs' time to build. So a call never waits for one, and a shape that is rare never gets one.
class GraphCache {
 public:
  static constexpr size_t kMostGraphs = 128;

  explicit GraphCache(const LoadedPlan& loaded) : loaded_(loaded) {}
  ~GraphCache() { clear(); }
  GraphCache(const GraphCache&) = delete;
  GraphCache& operator=(const GraphCache&) = delete;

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
