// The configurations of kernels/matmul/halo.cuh, and what each should cost.
#pragma once

#include "codegen/steps/problem.h"
#include "ir/ops.h"

namespace ingot::codegen {

// All that the choice depends on. A stem's rows of taps count as single taps of more channels.
struct HaloShape {
  Machine machine;
  ir::Window window;
  std::array<int64_t, 3> taps;  // planes, rows, columns
  int64_t channels = 0, filters = 0;
  bool gathers = false;
  int epilogue_cost = 0, tile_operands = 0;
  int64_t images = 1, height = 1024, width = 1024;  // of the result; these leave no tile short
};

struct HaloTiles {
  int height = 1, width = 1;      // in pixels of the result
  int warps = 4, row_blocks = 1;  // each warp has so many blocks of 16 pixels
  int slab = 16, slice = 8;       // the filters of a block, and the channels of a step
  int stages = 2;
  int shared_bytes = 0, resident = 1;
};

std::string to_string(const HaloShape& shape);
// If there are any at the default sizes, there are some at all sizes.
std::vector<Candidate> halo_candidates(const HaloShape& shape);

}  // namespace ingot::codegen
