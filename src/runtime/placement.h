// Which device runs a model.
#pragma once

#include "runtime/arena.h"

namespace ingot::runtime {

struct Placement {
  std::string name;                     // "cuda:0", "emulator" or "cpu"; empty if nothing here can run it
  std::shared_ptr<gpu::Device> device;  // null for the CPU
  std::string refusal;                  // why nothing can
  bool other_gpu = false;               // there are GPUs, of another kind
  std::shared_ptr<Arena> arena;         // one on that device to share, if any
};

// A named device must fit the target. Without a name this takes the first one that does, if any.
Placement place(const std::string& target, const std::string& device);

}  // namespace ingot::runtime
