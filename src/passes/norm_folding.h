// When a norm can do without a launch. fold_norm_scales prepares a graph for that, and the step pass
// fold_norms does it. Both ask here.
#pragma once

#include "ir/graph.h"

namespace ingot::passes {

constexpr int64_t kNormPartWidth = 32;  // the elements of a row that one pair of moments covers

// A layer or RMS norm of halves, along a last axis of a width that the kernels can merge.
bool is_foldable_norm(const ir::Node& node);
// A matmul or convolution that writes its result as one matrix, with one kernel at all sizes.
bool can_store_moments(const ir::Node& node);
// A matrix times a weight. Only such a matmul can apply a norm.
bool is_linear(const ir::Node& node);
// Folding a norm saves a launch, and costs work in the epilogue of each linear layer that reads it. On an
// H100 that pays up to this many rows, if those layers have `columns` results for each.
int64_t most_folded_rows(int64_t columns);

}  // namespace ingot::passes
