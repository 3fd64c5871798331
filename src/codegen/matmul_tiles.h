// The configurations of kernels/matmul/sm90.cuh, and what each should cost.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ingot::codegen {

// All that the choice depends on.
struct MatmulShape {
  int64_t batches = 1, m = 0, n = 0;
  int64_t steps = 0, least_steps = 0;  // of 64 along k: at the sample, and over the whole range
  bool convolution = false, transposed_b = false, tma_store = false, tile_operand = false;
  bool gated = false;  // `n` then counts the gate's columns too
  int column_operands = 0;
  int epilogue_cost = 0;  // instructions for each element
  bool normed = false;
};

struct MatmulTiles {
  int tile_m = 0, tile_n = 0, groups = 1;
  bool ping_pong = false;
  int resident = 1;  // blocks that fit on a multiprocessor
  int split_k = 1;
  int team_m = 1, team_n = 1;  // tiles along each axis that share their loads, by multicast
  bool gated = false;
  bool attends = false;
  bool reuses_ring = false;  // for partial sums, or if it attends, for its strips
  int stages = 0, strip_buffers = 0, shared_bytes = 0;

  int team() const { return team_m * team_n; }
  int cluster() const { return team() * split_k; }
  int sums() const { return tile_m * tile_n / 128 / (ping_pong ? 1 : groups); }  // registers of a thread
  int threads() const { return groups == 2 && sums() > 96 ? 384 : groups * 128 + 32; }
  int out_n() const { return gated ? tile_n / 2 : tile_n; }
  int strip_width() const { return out_n() % 64 == 0 ? 64 : 32; }
};

std::string to_string(const MatmulShape& shape);
std::string to_string(const MatmulTiles& tiles);
std::vector<MatmulTiles> matmul_candidates(const MatmulShape& shape);
// For kernels/attention/projected.cuh.
MatmulTiles attending_tiles(const MatmulShape& shape, int rows, bool ping_pong);
double estimate_seconds(const MatmulShape& shape, const MatmulTiles& tiles);

}  // namespace ingot::codegen
