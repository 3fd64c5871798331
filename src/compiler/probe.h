// Graphs that look inside another, for `ingot verify`. They work on optimised graphs, so a fused node is
// judged by what it stores.
#pragma once

#include "ir/graph.h"

namespace ingot::compiler {

// A value that a run computes and stores.
struct Probed {
  ir::Value node;
  std::vector<int> sources;  // the probed values that it reads, directly or through views
  bool is_output = false;
};

std::vector<Probed> probed_values(const ir::Graph& graph);

// With fp32 in the place of every narrower float, but for those of inputs and weights.
ir::Graph widened(ir::Graph graph);

// Computes the graph and its widened twin side by side, so that neither's values pile up. It has a float64
// [4] output for each probed value: the sum of squared differences, the twin's sum of squares, its greatest
// magnitude, and how many elements are not finite where the twin's are. All leave out what is not finite.
ir::Graph compared_with_widened(const ir::Graph& graph);

// Has a float64 [4] output for each layer that is rounded to 8 or 4 bits, named by a number, a space and the
// layer. With that layer alone rounded, it holds the sum of the outputs' squared differences from the widened
// twin's, the twin's sum of squares, how many of the layer's inputs are clipped, and how many it has.
std::optional<ir::Graph> rounded_one_by_one(const ir::Graph& graph);

// With one probed value as its only output. Empty if only the run knows that value's size.
std::optional<ir::Graph> cut_at(const ir::Graph& graph, size_t probed);

// So that a run goes on past an overflow, and shows where its infinities lead.
ir::Graph without_overflow_checks(ir::Graph graph);

}  // namespace ingot::compiler
