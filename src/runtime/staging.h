#pragma once

#include "gpu/captured.h"
#include "runtime/loaded_plan.h"

namespace ingot::runtime {

// Room for the inputs that have none in the arena. One gets it the first time that kernels cannot read the
// caller's tensor in place.
class Staging {
 public:
  explicit Staging(const LoadedPlan& loaded) : loaded_(loaded) {}

  gpu::Address address_of(int buffer) {
    gpu::Memory& memory = memory_[buffer];
    if (!memory.owner) memory = loaded_.device->allocate(loaded_.plan.buffers[buffer].bytes);
    return memory.address;
  }

  void add_to(gpu::Resources& resources) const {
    for (const auto& [buffer, memory] : memory_) resources.push_back(memory.owner);
  }

 private:
  const LoadedPlan& loaded_;
  std::map<int, gpu::Memory> memory_;
};

}  // namespace ingot::runtime
