#pragma once

#include "ir/graph.h"

namespace ingot::importer {

// An output whose size along these axes depends on the data.
struct CountedOutput {
  int output = 0;
  std::vector<int> axes;
};

// Replaces the sizes that depend on the data by their bounds. The real elements of every tensor then come
// first along each axis, and whatever works across such an axis masks the rest. For each output that it
// returns, it adds an output "<name>.shape" at the end, in the same order.
std::vector<CountedOutput> bound_counted(ir::Graph& graph);

}  // namespace ingot::importer
