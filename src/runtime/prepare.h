// Turns weights as the checkpoint has them into weights as the run reads them.
#pragma once

#include "runtime/program.h"

namespace ingot::runtime {

// Marks the launches of Plan::prepare that must run again after these weights change.
std::vector<bool> affected_launches(const plan::Plan& plan, const std::vector<bool>& changed);

// The Persistent block.
class PreparedWeights {
 public:
  PreparedWeights(const Program& program, bool poison);

  gpu::Address address() const { return memory_.address; }
  // As Executor::set_weights. It waits for its work, and no run may be in flight.
  void update(const std::vector<HostTensor>& values, const std::vector<bool>& changed);

 private:
  const Program& program_;
  gpu::Memory memory_;
  FaultWord fault_;
  bool poison_;
  bool complete_ = false;
};

}  // namespace ingot::runtime
