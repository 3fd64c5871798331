// Which nodes get no step, because the kernels that read them compute them.
#pragma once

#include <unordered_set>

#include "ir/graph.h"

namespace ingot::codegen {

std::unordered_set<ir::Value> nodes_to_inline(const ir::Graph& graph);

}  // namespace ingot::codegen
