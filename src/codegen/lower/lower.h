#pragma once

#include "codegen/steps/step.h"

namespace ingot::codegen {

// Gives each node that computes a step. So many of the last inputs are `parameters`: see View::is_parameter.
Program lower(const ir::Graph& graph, const Machine& machine, size_t parameters = 0);

}  // namespace ingot::codegen
