// Convolution of few channels or few filters: kernels/matmul/halo.cuh.
#pragma once

#include "codegen/families/window/window.h"

namespace ingot::codegen {

// Empty unless the convolution is dense, in halves or 8 bits, and has few channels or few filters.
Variants lower_halo(const ir::op::Convolution& op, const NodeContext& context);
// Both in one kernel, or null unless the first is such a convolution, and the second can pool its tiles.
std::shared_ptr<const Problem> pooled_halo(const Problem& convolution, const Pooling& pooling);

}  // namespace ingot::codegen
