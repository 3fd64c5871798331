#pragma once

#include "codegen/steps/step.h"

namespace ingot::codegen {

// Gives each node that computes a step. So many of the last inputs are `parameters`: see View::is_parameter.
// If it `inlines`, the nodes that inlining.h names get none.
// `faults` are those that have codes already, in other entries of the model.
Program lower(const ir::Graph& graph, const Machine& machine, size_t parameters = 0, bool inlines = true,
              const std::vector<std::string>& faults = {});

}  // namespace ingot::codegen
