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
  int64_t stem_channels = 0;  // of a pixel, if it gathers rows of taps
  int epilogue_cost = 0, tile_operands = 0;
  int element_bytes = 2, result_bytes = 2;
  std::optional<ir::op::Pool> pool;
  int64_t images = 1, height = 1024, width = 1024;  // of the final result; these leave no tile short

  bool gathers() const { return stem_channels > 0; }
  // The convolution's pixels along a side that so many final ones take.
  int64_t unpooled(int side, int64_t pixels) const {
    return pool ? (pixels - 1) * pool->window.stride[side] + pool->size[side] : pixels;
  }
};

struct HaloTiles {
  int height = 1, width = 1;      // in pixels of the final result
  int warps = 4, row_blocks = 1;  // each warp has so many blocks of 16 pixels
  int slab = 16, slice = 8;       // the filters of a block, and the channels of a step
  int stages = 2;
  int pitch = 0, result_pitch = 0;  // in shared memory: of a pixel or a stem's row, and of a pixel to pool
  int shared_bytes = 0, resident = 1;
};

std::string to_string(const HaloShape& shape);
// If there are any at the default sizes, there are some at all sizes.
std::vector<Candidate> halo_candidates(const HaloShape& shape);

}  // namespace ingot::codegen
