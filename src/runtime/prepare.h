// Turns weights as the checkpoint has them into weights as the run reads them.
#pragma once

#include "runtime/loaded_plan.h"
#include "runtime/weight_value.h"

namespace ingot::runtime {

// The uploads and the launches of Plan::prepare that one change of weights needs.
struct Preparation {
  std::vector<bool> weights, launches;

  static Preparation after_change(const plan::Plan& plan, const std::vector<bool>& changed);

  // The Persistent buffers that it writes, wholly or in part, by rising offset.
  std::vector<int> written_buffers(const plan::Plan& plan) const;
};

// `buffers` has the address of each Persistent buffer. It waits for its work, even if it throws.
void prepare(const LoadedPlan& loaded, const Preparation& work, const std::vector<WeightValue>& values,
             std::vector<gpu::Address> buffers, gpu::Stream stream, bool poison);

}  // namespace ingot::runtime
