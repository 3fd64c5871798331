#pragma once

#include <mutex>
#include <set>

#include "runtime/arena.h"
#include "runtime/prepare.h"

namespace ingot::runtime {

// The Persistent block, which all contexts of a model read. It never moves, since graphs hold its addresses,
// the caller's among them. So an update is prepared in a second block while runs go on, and copied in between
// two runs.
class DeviceWeights {
 public:
  DeviceWeights(const LoadedPlan& loaded, bool poison);

  const gpu::Memory& memory() const { return memory_; }
  void update(const std::vector<WeightValue>& values, const std::vector<bool>& changed);  // as in Executor

  // A run reads the weights only while it has a turn in an arena that is listed here.
  void add_reader(Arena& arena);
  void remove_reader(Arena& arena);
  // Locks the arena for a run. An update that is waiting goes first, so that busy callers cannot starve it.
  std::unique_lock<std::mutex> admit(Arena& arena);

 private:
  // The gate opens last: until then no reader can leave and take its arena's mutex with it.
  struct Stopped {
    std::unique_lock<std::mutex> gate;
    std::vector<std::unique_lock<std::mutex>> arenas;
  };

  Stopped stop_readers();
  void update_aside(const Preparation& work, const std::vector<WeightValue>& values);
  void update_in_place(const Preparation& work, const std::vector<WeightValue>& values);

  const LoadedPlan& loaded_;
  gpu::Memory memory_;
  gpu::OwnStream stream_;  // not the default one, on which runs may be waiting
  bool poison_;
  std::vector<WeightValue> values_;  // of the last update that succeeded
  bool is_whole_ = false;            // it changes only while readers are stopped
  std::mutex gate_;                  // for readers_ too
  std::set<Arena*> readers_;
};

}  // namespace ingot::runtime
