// The matmul kernels without clusters: kernels/matmul/tiled.cuh and ieee.cuh.
#pragma once

#include "codegen/families/matmul/product.h"

namespace ingot::codegen {

// Split-k cuts the operands' rows at multiples of so many bytes. Every tile's depth divides it.
constexpr int64_t kSplitBytes = 256;

class TiledMatmul : public Matmul {
 public:
  explicit TiledMatmul(const Product& of);
  // Split-k: it applies no epilogue, and stores the sums of each part of k in fp32, as [batch, part, m, n].
  TiledMatmul(const Product& of, const View& sums);

  Variants split(const Cuts& cuts) const override;
  Resources resources(const Candidate& candidate) const override;
  Rendered render(const Candidate& candidate, const Hints& hints) const override;

  // Gives a variant this problem, and the key and candidates for its sample.
  void add_candidates(Variant& variant) const;

 private:
  int64_t split_k_ = 1;
  Epilogue epilogue_;
};

}  // namespace ingot::codegen
