// The parts of the Hopper matmul's source, for kernels that are built on it.
#pragma once

#include "codegen/matmul.h"
#include "codegen/matmul_tiles.h"

namespace ingot::codegen {

// How each of the epilogue's operands reaches it, and how the result leaves.
struct Staging {
  std::vector<int> places;  // in `staged`: the columns, the tile operand, the gate, a norm's mean and scale
  std::vector<View> columns;
  std::optional<View> tile;
  bool tma_store = false;
  std::optional<View> moments;
};

// If the product stores moments this allocates their buffer, so it works only while its step is lowered.
Staging plan_staging(const Product& product, bool attends = false);
MatmulShape shape_at(const Product& product, const Staging& staging, const SymbolValues& at);
// Returns how to launch it. If the tiles attend, the caller renders the maps `b` and `out`.
Entry render_sm90_product(Writer& writer, const Product& product, const Staging& staging,
                          const MatmulTiles& tiles);
// For a variant that has its product, staging and sample.
void add_sm90_candidates(Variant& variant);

}  // namespace ingot::codegen
