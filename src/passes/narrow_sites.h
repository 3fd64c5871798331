// Which activations are stored in 8 bits, and what calibration finds of them.
#pragma once

#include "passes/narrow_weights.h"

namespace ingot::passes {

// A tensor that is rounded to 8 bits, once for all the layers that multiply it.
struct Site {
  ir::Value tensor;
  ir::Value source;  // what computes it, under any reshapes and permutations
  std::vector<ir::Value> layers;
  bool is_only_copy = false;  // nothing needs it wide, so its source stores it narrow
  ir::Value peaks;            // from calibration: the greatest magnitude of each channel
};

std::vector<Site> find_sites(const ir::Graph& graph, const Quantization& quantization);
// Runs the calibration, and keeps each site's peaks as a weight of the graph.
void calibrate(ir::Graph& graph, std::vector<Site>& sites, const Quantization& quantization);

}  // namespace ingot::passes
