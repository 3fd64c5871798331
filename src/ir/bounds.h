// The range that a tensor's elements provably lie in.
#pragma once

#include <limits>

#include "ir/graph.h"

namespace ingot::ir {

// A float may also be NaN.
struct Bounds {
  double low = -std::numeric_limits<double>::infinity(), high = std::numeric_limits<double>::infinity();

  bool lie_within(double least, double most) const { return low >= least && high <= most; }
};

// It follows views, and the clamps, sigmoids, casts and scalings of the nearest expressions.
Bounds bounds_of(const Value& x, int depth = 4);

}  // namespace ingot::ir
