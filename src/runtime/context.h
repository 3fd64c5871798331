#pragma once

#include <list>
#include <optional>

#include "runtime/executor.h"
#include "runtime/program.h"

namespace ingot::runtime {

// All that runs change: an arena, and the graphs that address it. Its runs take turns on the device, whatever
// streams they are on.
class Context {
 public:
  static constexpr size_t kMostGraphs = 128;

  Context(const Program& program, gpu::Address weights, bool poison);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  void run(const Call& call);
  std::vector<Timing> profile(const Call& call);
  void wait();         // for every run so far
  void synchronize();  // and report a fault in any of them

 private:
  const gpu::Executable& graph_for(const SymbolValues& symbols);
  std::vector<gpu::BoundLaunch> bind(const SymbolValues& symbols);
  bool is_short(const SymbolValues& symbols) const;
  void launch_directly(const Call& call);
  void copy_inputs(const Call& call, const gpu::Bindings& bindings);
  void copy_outputs(const Call& call, const gpu::Bindings& bindings);

  const Program& program_;
  gpu::Device& device_;
  bool poison_;
  gpu::Memory arena_;
  FaultWord fault_;
  gpu::Bindings bindings_;
  gpu::Event finished_;                     // follows the latest run
  std::optional<gpu::Stream> last_stream_;  // of that run, unless the host has seen it finish
  std::list<std::pair<SymbolValues, gpu::Executable>> graphs_;  // the latest used first
};

}  // namespace ingot::runtime
