#pragma once

#include "gpu/binder.h"
#include "plan/plan.h"

namespace ingot::runtime {

// Where the blocks of device memory are.
struct Blocks {
  gpu::Address arena = 0, persistent = 0, state = 0;
  bool operator==(const Blocks&) const = default;
};

// A plan's kernels, loaded on a device. It never changes, so any number of contexts can share it.
struct LoadedPlan {
  LoadedPlan(const plan::Plan& source, const std::map<std::string, std::string>& headers,
             std::shared_ptr<gpu::Device> on);

  // The address of each buffer, given those of the blocks. Scratch and callers' tensors are left out.
  std::vector<gpu::Address> place_buffers(const Blocks& blocks) const;

  // Calls `visit` with the index of each launch of Plan::run that happens at the binder's symbols.
  template <class Visit>
  void for_each_active(gpu::Binder& binder, const Visit& visit) const {
    for (size_t i = 0; i < conditions_.size(); ++i) {
      if (binder.sizes[conditions_[i]] >= 0 && binder.has_blocks(forms_[i])) visit(i);
    }
  }
  void bind(size_t index, gpu::Binder& binder, const gpu::Bindings& bindings, gpu::BoundLaunch& bound,
            std::vector<gpu::Reference>* references = nullptr) const;
  // All the launches that happen.
  std::vector<gpu::BoundLaunch> bind_run(gpu::Binder& binder, const gpu::Bindings& bindings) const;
  void list_extents(const plan::Launch& launch, const gpu::Bindings& bindings, gpu::BoundLaunch& bound) const;

  const plan::Plan& plan;
  const std::shared_ptr<gpu::Device> device;
  std::vector<gpu::Function> functions;  // by index in Plan::kernels
  SizeTable sizes;                       // of Plan::run
  std::vector<bool> lendable;            // by buffer: a caller's tensor can stand in for it
  // Kernels read buffers of Storage::Caller, and what earlier runs left in State, before they wait, as they
  // do weights.
  const bool has_parameters;

 private:
  // By index in Plan::run. A dynamic plan has thousands, of which a call skips most on their condition alone.
  std::vector<SizeTable::Slot> conditions_;
  std::vector<gpu::LaunchForm> forms_;
  std::vector<std::string> labels_;  // for profilers
  std::vector<bool> is_dependent_;
};

inline bool is_callers(const plan::Buffer& buffer) { return buffer.storage == plan::Storage::Caller; }
// Its condition holds and its grid is not empty.
bool is_active(const plan::Launch& launch, const SymbolValues& symbols);

// Where kernels report faults. It is in host memory, so that looking at it costs no synchronisation.
class FaultWord {
 public:
  explicit FaultWord(gpu::Device& device);

  gpu::Address address() const { return memory_.address; }
  const gpu::Memory& memory() const { return memory_; }
  bool is_set() const;
  // If it is set, clears it and throws the fault's message after `prefix`. No kernel may be running.
  void report(const plan::Plan& plan, ErrorKind kind, std::string_view prefix);

 private:
  gpu::Memory memory_;
};

}  // namespace ingot::runtime
