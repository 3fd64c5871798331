#include "codegen/matmul_tiles.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "base/format.h"
#include "codegen/program.h"

namespace ingot::codegen {
namespace {

constexpr std::array<std::pair<int, int>, 6> kTeams{{{1, 1}, {2, 1}, {1, 2}, {2, 2}, {1, 4}, {4, 1}}};

int64_t tile_count(const MatmulShape& shape, const MatmulTiles& tiles) {
  return shape.batches * blocks_of(shape.m, int64_t{tiles.tile_m} * tiles.team_m) * tiles.team_m *
         blocks_of(shape.n, int64_t{tiles.tile_n} * tiles.team_n) * tiles.team_n;
}

// A cluster lies within one group of multiprocessors, and large ones do not fill those evenly.
int blocks_in_a_wave(int cluster) {
  return cluster <= 2 ? kMultiprocessors : cluster == 3 ? 117 : cluster == 6 ? 102 : 120;
}

std::vector<MatmulTiles> tile_shapes() {
  std::vector<MatmulTiles> shapes;
  for (const int n : {32, 64, 96, 128, 192}) shapes.push_back({64, n, 1});
  for (const int n : {32, 64, 96, 128, 160, 192, 256}) shapes.push_back({128, n, 2});
  for (const int n : {64, 96, 128}) shapes.push_back({256, n, 2});
  for (const int n : {64, 128, 192, 256}) shapes.push_back({64, n, 2, true});
  for (const int n : {64, 96, 128, 160, 192}) shapes.push_back({128, n, 2, true});
  return shapes;
}

// Gives the ring what the other parts of kernels/matmul/sm90_layout.cuh leave. False if that is too little.
bool divide_shared_memory(const MatmulShape& shape, MatmulTiles& tiles) {
  const int budget = (kSharedBytes + 1024) / tiles.resident - 1024;  // the driver keeps 1 KiB for each block
  const int warps =
      static_cast<int>(blocks_of(int64_t{tiles.groups} * 4, tiles.split_k));  // that finish rows
  const int stage = (tiles.tile_m + tiles.tile_n) * 128;
  const int strips = tiles.sums() * (tiles.gated ? 1 : 2) / tiles.strip_width();
  const int partials = warps * (tiles.split_k - 1) * 16 * tiles.tile_n * 4;
  const int barriers = 384;
  const auto fixed_bytes = [&](int buffers) {
    const int strip_bytes = warps * buffers * 16 * tiles.strip_width() * 2;
    return (tiles.attends && tiles.reuses_ring ? 0 : strip_bytes) + (tiles.reuses_ring ? 0 : partials) +
           tiles.groups * shape.column_operands * tiles.out_n() * 4 + barriers;
  };
  const int64_t rounds = blocks_of(tile_count(shape, tiles), int64_t{kMultiprocessors} * tiles.resident);
  const int useful =
      static_cast<int>(std::clamp<int64_t>(blocks_of(shape.steps, tiles.split_k) * rounds, 2, 12));
  const auto stages_with = [&](int buffers) {
    return std::min((budget - fixed_bytes(buffers)) / stage, useful);
  };

  tiles.strip_buffers = shape.tma_store ? strips : 0;
  // Partial sums in the ring cost a barrier across the cluster, and may buy stages.
  if (const int apart = stages_with(tiles.strip_buffers); tiles.split_k > 1 && apart < 5) {
    tiles.reuses_ring = true;
    const int stages = stages_with(tiles.strip_buffers);
    tiles.reuses_ring = stages > apart && stages * stage >= partials;
  }
  // Results can leave through fewer buffers, in turn, where that buys a stage.
  for (int fewer = strips - 1; fewer >= 2 && shape.tma_store && !shape.tile_operand && !tiles.attends;
       --fewer) {
    const int stages = stages_with(tiles.strip_buffers);
    if (strips % fewer == 0 && stages < 5 && stages_with(fewer) > stages) tiles.strip_buffers = fewer;
  }
  tiles.stages = stages_with(tiles.strip_buffers);
  tiles.shared_bytes = tiles.stages * stage + fixed_bytes(tiles.strip_buffers);
  return tiles.stages >= (shape.steps <= 2 ? 2 : std::min(useful, 3));
}

bool is_sensible_team(const MatmulShape& shape, const MatmulTiles& tiles) {
  constexpr int kLargestCluster = 8;  // that every Hopper GPU can run
  const int64_t blocks = tile_count(shape, tiles) * tiles.split_k;
  const int64_t rows = blocks_of(shape.m, tiles.tile_m), columns = blocks_of(shape.n, tiles.tile_n);
  if (tiles.cluster() > kLargestCluster || tiles.resident > 1 || shape.steps < 4 ||
      blocks < kMultiprocessors / 3)
    return false;
  if ((shape.transposed_b && tiles.team_m > 1) || (tiles.gated && tiles.team_m > 2)) return false;
  // Only pairs fill the GPU. Larger clusters pay where one wave runs long.
  if (tiles.cluster() > 2 && (blocks > kMultiprocessors || shape.steps < 8 * tiles.split_k)) return false;
  const auto wastes = [](int64_t count, int team) { return blocks_of(count, team) * team * 4 > count * 5; };
  return !wastes(rows, tiles.team_m) && !wastes(columns, tiles.team_n);
}

bool is_sensible(const MatmulShape& shape, const MatmulTiles& tiles) {
  const int64_t count = tile_count(shape, tiles);
  if (shape.transposed_b && tiles.tile_n % 64 != 0) return false;
  if (tiles.out_n() % 32 != 0) return false;
  if (tiles.resident == 2 && tiles.sums() > (tiles.groups == 1 ? 96 : 48)) return false;  // it would spill
  if (tiles.sums() > 128 && !shape.tma_store) return false;
  if (tiles.tile_n >= 2 * std::max<int64_t>(shape.n, 64) ||
      tiles.tile_m >= 2 * std::max<int64_t>(shape.m, 64))
    return false;
  if (tiles.ping_pong && count <= kMultiprocessors) return false;
  if (tiles.team() > 1 && !is_sensible_team(shape, tiles)) return false;
  if (tiles.split_k == 1) return true;
  return !tiles.ping_pong && tiles.tile_m == 64 * tiles.groups && tiles.split_k <= 4 * tiles.groups &&
         shape.least_steps >= 2 * int64_t{tiles.split_k} &&
         count * tiles.split_k <= int64_t{kMultiprocessors} * tiles.resident;
}

}  // namespace

// Problems that agree up to the semicolon are alike enough to share an entry of the shipped table.
std::string to_string(const MatmulShape& shape) {
  constexpr int64_t kManyRows = 65536;
  const auto step =
      std::max<int64_t>(static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(shape.m))) / 4, 64);
  const int64_t rows = shape.m > kManyRows / 2 ? kManyRows : blocks_of(shape.m, step) * step;
  return formatted(
      "{} {}x{}x{}x{}{}{}{}{}{}; rows={}{} columns={} cost={}", shape.convolution ? "convolution" : "matmul",
      shape.batches, rows, shape.n, shape.steps * 64, shape.transposed_b ? " transposed" : "",
      shape.tma_store ? "" : " scattered", shape.tile_operand ? " residual" : "", shape.gated ? " gated" : "",
      shape.epilogue_cost >= 8 && !shape.tile_operand ? " activation" : "", shape.m,
      shape.normed ? " normed" : "", shape.column_operands, shape.epilogue_cost);
}

std::string to_string(const MatmulTiles& tiles) {
  return formatted("{}x{}{}{}{}{}{}", tiles.tile_m, tiles.tile_n, tiles.gated ? "_gated" : "",
                   tiles.ping_pong ? "_pingpong" : "", tiles.resident > 1 ? "_paired" : "",
                   tiles.split_k > 1 ? formatted("_split{}", tiles.split_k) : "",
                   tiles.team() > 1 ? formatted("_multicast{}x{}", tiles.team_m, tiles.team_n) : "");
}

std::vector<MatmulTiles> matmul_candidates(const MatmulShape& shape) {
  std::vector<MatmulTiles> candidates;
  for (MatmulTiles tiles : tile_shapes()) {
    tiles.gated = shape.gated;
    for (const int resident : {1, 2}) {
      for (const int split_k : {1, 2, 3, 4, 6, 8}) {
        for (const auto& [team_m, team_n] : kTeams) {
          tiles.resident = resident, tiles.split_k = split_k, tiles.team_m = team_m, tiles.team_n = team_n;
          if (MatmulTiles filled = tiles; is_sensible(shape, filled) && divide_shared_memory(shape, filled))
            candidates.push_back(filled);
        }
      }
    }
  }
  return candidates;
}

MatmulTiles attending_tiles(const MatmulShape& shape, int rows, bool ping_pong) {
  MatmulTiles tiles{rows, 192, rows > 64 || ping_pong ? 2 : 1, ping_pong};
  tiles.attends = true, tiles.reuses_ring = !ping_pong;
  MatmulShape endless = shape;  // so that the ring fills shared memory, and can hold the strips
  endless.steps = 1 << 20, endless.batches = 1;
  divide_shared_memory(endless, tiles);
  return tiles;
}

// In clocks of the busiest multiprocessor. The constants are a least-squares fit to the tuner's timings on an
// H100.
double estimate_seconds(const MatmulShape& shape, const MatmulTiles& tiles) {
  const auto real = [](int64_t value) { return static_cast<double>(value); };
  // Limits that are close to each other add up in part.
  const auto slowest = [](double a, double b) { return std::pow(std::pow(a, 4) + std::pow(b, 4), 0.25); };
  const double m = tiles.tile_m, n = tiles.tile_n;
  const int64_t blocks = tile_count(shape, tiles) * tiles.split_k;
  const double rounds = real(blocks_of(blocks, blocks_in_a_wave(tiles.cluster())));
  const double steps = real(blocks_of(shape.steps, tiles.split_k));
  const double busy = std::min(1.0, real(blocks) / kMultiprocessors);

  const double multiply = std::max(m * n / 32, m + m * n / 64 + 0.2 * (m + n));  // or shared memory's traffic
  const double fetch =
      (m * (0.35 + 0.65 / tiles.team_n) + n * (0.55 + 0.45 / tiles.team_m)) * (0.32 + 2 * busy);
  const double latency = 100 + 1060.0 / (tiles.stages - 1) / (rounds > 1 ? tiles.resident : 1);
  const bool starves = tiles.stages <= 3 && steps > 3 && tiles.resident == 1;
  const double loop = steps * slowest(slowest(multiply, fetch), latency) * (starves ? 1.1 : 1);
  const double epilogue =
      m * tiles.out_n() * ((shape.tma_store ? 0.08 : 0.25) + 0.0093 * shape.epilogue_cost);
  const double hidden = rounds > 1 && (tiles.ping_pong || tiles.resident > 1) ? std::min(loop, epilogue) : 0;
  const double cold_weights = rounds == 1 ? std::max(steps - tiles.stages, 0.0) * n * 0.15 : 0;
  const double work = rounds * (loop + epilogue - 0.8 * hidden) + hidden + cold_weights;

  const double row_elements =
      real(shape.n * (shape.tile_operand ? 2 : 1)) + real(shape.steps * 64) / (shape.convolution ? 9 : 1);
  const double memory = real(shape.batches * shape.m) * row_elements * 2 / 1780;
  const bool blocks_next_kernel = tiles.shared_bytes > kSharedBytes / 2 && blocks > kMultiprocessors / 2;
  const double start = 1420 + 2030 * busy + (blocks_next_kernel ? 1200 : 0) + (tiles.team() > 1 ? 450 : 0) +
                       (tiles.split_k > 1 ? 240 * tiles.split_k + 0.124 * m * n : 0);
  return (start + slowest(work, memory)) / kClockHertz;
}

}  // namespace ingot::codegen
