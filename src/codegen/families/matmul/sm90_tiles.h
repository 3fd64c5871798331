// The configurations of kernels/matmul/sm90.cuh, and what each should cost.
#pragma once

#include "base/types.h"
#include "codegen/families/matmul/sm90_costs.h"
#include "codegen/steps/machine.h"
#include "matmul/sm90_layout.h"

namespace ingot::codegen {

// All that the choice depends on.
struct MatmulShape {
  Machine machine;
  DType dtype = DType::F16;
  int result_bytes = 2;  // of an element
  int64_t batches = 1, m = 0, n = 0;
  int64_t k_tiles = 0, least_k_tiles = 0;  // panels along k: at the sample, and over the whole range
  bool convolution = false, transposed_b = false, tma_store = false, tile_operand = false;
  bool gated = false;  // `n` then counts the gate's columns too
  int column_operands = 0;
  int epilogue_cost = 0;  // instructions for each element
  bool normed = false;
  int prologue_cost = 0, prologue_operands = 0;  // a cost of 0 means that there is none
  int a_panels = 1;

  bool splits_floats() const { return machine.arithmetic_for(dtype) == Arithmetic::Tf32x3; }
};

struct MatmulTiles : MatmulBlock {
  int resident = 1;  // blocks that fit on a multiprocessor
};

// The elements in a row of an operand's tile.
inline int panel_width(DType dtype) { return MatmulLayout::row_bytes * 8 / bits_of(dtype); }

std::string to_string(const MatmulShape& shape);
std::string to_string(const MatmulTiles& tiles);
std::vector<MatmulTiles> matmul_candidates(const MatmulShape& shape);
// Gives the ring as many stages as fit and are of use. False if those are too few.
bool divide_shared_memory(const MatmulShape& shape, MatmulTiles& tiles);
double estimate_seconds(const MatmulShape& shape, const MatmulTiles& tiles, const MatmulCosts& costs = {});

}  // namespace ingot::codegen
