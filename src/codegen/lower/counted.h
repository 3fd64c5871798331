// Dimensions that a run counts. Kernels are rendered for their bounds, and skip what lies past the count.
#pragma once

#include <unordered_map>

#include "ir/graph.h"

namespace ingot::codegen {

struct BoundedGraph {
  ir::Graph graph;  // with each such dimension's bound in its place
  // The nodes whose rows run along one, as an index into Graph::counted.
  std::unordered_map<ir::Value, size_t> rows;
};

BoundedGraph with_bounds(const ir::Graph& graph);

}  // namespace ingot::codegen
