// The Hopper matmul, kernels/matmul/sm90.cuh, and the parts of it that other kernels are built on.
#pragma once

#include "codegen/families/matmul/product.h"
#include "codegen/families/matmul/sm90_tiles.h"

namespace ingot::codegen {

// How each of the epilogue's operands reaches it, and how the result leaves.
struct Staging {
  Names members;  // by operand: its member of the kernel's Staged, or nothing if it is fetched
  std::vector<View> columns;
  std::optional<View> tile, row;
  bool tma_store = false;
};

bool stores_by_tma(const Product& product);
// With `keeps_result`, the result stays in shared memory, for a kernel that goes on from there.
Staging plan_staging(const Product& product, bool keeps_result = false);
MatmulShape shape_at(const Product& product, const Staging& staging, const SymbolValues& at);
Resources sm90_resources(const Product& product, const MatmulTiles& tiles);
// A kernel that keeps its result renders the maps `b` and `out` itself. Each of its batches is one tile high.
void render_sm90_product(Writer& writer, const Product& product, const Staging& staging,
                         const MatmulTiles& tiles, bool keeps_result = false);
bool can_reverse_product(const Product& product);

class Sm90Matmul : public Matmul {
 public:
  explicit Sm90Matmul(const Product& of) : Sm90Matmul(of, plan_staging(of)) {}

  Variants split(const Cuts& cuts) const override;
  Resources resources(const Candidate& candidate) const override;
  Rendered render(const Candidate& candidate, const Hints& hints) const override;
  std::optional<View> streamed_weights() const override { return product.b; }
  bool can_reverse() const override { return can_reverse_product(product); }

  // Gives a variant the key and candidates for its sample.
  void add_candidates(Variant& variant) const;

  const Staging staging;

 private:
  Sm90Matmul(const Product& of, Staging staged);
};

}  // namespace ingot::codegen
