// Matches a checkpoint's tensors to a plan's weights.
#pragma once

#include "plan/plan.h"
#include "runtime/weight_value.h"

namespace ingot::runtime {

using WeightUpdate = std::map<std::string, WeightValue>;

// The update as values of the declared types, in the order of Plan::weights, unset where it has
// none. One error lists all that is wrong with it. It may hold a fixed weight at its `current` value.
std::vector<WeightValue> match_weights(const plan::Plan& plan, const std::vector<WeightValue>& current,
                                       const WeightUpdate& update);

// Their contents, with null data for those that are unset.
std::vector<HostTensor> on_host(const std::vector<WeightValue>& values);

// The swappable weights, a tied one under each of its names.
std::vector<plan::Port> settable_weights(const plan::Plan& plan);

// Empty if the plan has every weight that it reads; else the message that lists those it lacks.
std::string describe_unset(const plan::Plan& plan, const std::vector<WeightValue>& values);

}  // namespace ingot::runtime
