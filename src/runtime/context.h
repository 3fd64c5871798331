#pragma once

#include <list>

#include "runtime/arena.h"
#include "runtime/executor.h"
#include "runtime/program.h"

namespace ingot::runtime {

// All that runs change: an arena, which other contexts may share, and the graphs that address it.
class Context {
 public:
  static constexpr size_t kMostGraphs = 128;

  Context(const Program& program, gpu::Address weights, std::shared_ptr<Arena> arena, bool poison);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  void run(const Call& call);
  std::vector<Timing> profile(const Call& call);
  void wait();         // for every run so far
  void synchronize();  // and report a fault in any of them

 private:
  std::unique_lock<std::mutex> enter_arena();
  void report_earlier_faults();
  const gpu::Executable& graph_for(const SymbolValues& symbols);
  std::vector<gpu::BoundLaunch> bind(const SymbolValues& symbols);
  bool is_short(const SymbolValues& symbols) const;
  void launch_directly(const Call& call);
  void copy_inputs(const Call& call, const gpu::Bindings& bindings);
  void copy_outputs(const Call& call, const gpu::Bindings& bindings);

  const Program& program_;
  gpu::Device& device_;
  bool poison_;
  gpu::Address weights_;
  std::shared_ptr<Arena> arena_;
  gpu::Address arena_address_ = 0;  // as the bindings and the graphs have it
  FaultWord fault_;
  gpu::Bindings bindings_;
  std::list<std::pair<SymbolValues, gpu::Executable>> graphs_;  // the latest used first
};

}  // namespace ingot::runtime
