// Self-attention as the epilogue of the linear layer that projects it: kernels/attention/projected.cuh.
#pragma once

#include "codegen/families/attention/attention.h"
#include "codegen/families/matmul/sm90.h"

namespace ingot::codegen {

// The variants that compute both, each under the condition that it is faster than two launches. Empty if the
// kernel cannot compute them.
Variants projected_attention(const Product& projection, const Attention& attention,
                             const SymbolValues& sample);

}  // namespace ingot::codegen
