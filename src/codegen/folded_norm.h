// A layer or RMS norm between matmuls needs no launch of its own: see kernels/matmul/sm90_norm.cuh.
#pragma once

#include "codegen/matmul.h"

namespace ingot::codegen {

constexpr int64_t kPartWidth = 32;  // the elements of a row that one pair of moments covers

// The product as a range that starts at `rows` computes it. Where that applies the norm, the epilogue gets
// two more operands at its end, each row's mean and scale, which only the kernel can supply.
Product form_at(Product product, int64_t rows);
// Moments to time a kernel on: noise would make rows seem far from zero.
Content plain_moments(const FoldedNorm& norm);
void render_norm(Writer& writer, const FoldedNorm& norm);

}  // namespace ingot::codegen
