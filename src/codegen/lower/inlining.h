// Which nodes get no step, because the kernels that read them compute them.
#pragma once

#include <unordered_set>

#include "ir/graph.h"

namespace ingot::codegen {

constexpr size_t kMostInlinedParts = 4;  // of a concatenation, where each is a branch

std::unordered_set<ir::Value> nodes_to_inline(const ir::Graph& graph);

}  // namespace ingot::codegen
