// A linear layer of few rows on Hopper: kernels/matmul/streamed.cuh.
#pragma once

#include "codegen/families/matmul/product.h"
#include "codegen/families/norm/row_norm.h"

namespace ingot::codegen {

// A norm whose result is the layer's input, and which the layer's kernel computes.
struct InputNorm {
  NormOfRows norm;
  bool is_stored = false;  // for other readers
};

constexpr int kMostPackedRows = 64;

bool can_stream(const Product& product);
// The most rows for which the kernel can compute this norm; 0 if none.
int most_normalized_rows(const NormOfRows& norm);
// For ranges of at most kFewRows, or kMostPackedRows if the weights are narrow. `evicts` is whether L2 should
// give up these weights before anything else.
std::shared_ptr<const Problem> streamed_of(const Product& product, bool evicts,
                                           const std::optional<InputNorm>& norm = {});

}  // namespace ingot::codegen
