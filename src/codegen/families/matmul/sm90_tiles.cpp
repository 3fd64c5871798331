#include "codegen/families/matmul/sm90_tiles.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "base/format.h"

namespace ingot::codegen {
namespace {

constexpr std::array<std::pair<int, int>, 6> kMulticasts{{{1, 1}, {2, 1}, {1, 2}, {2, 2}, {1, 4}, {4, 1}}};

int64_t tile_count(const MatmulShape& shape, const MatmulBlock& tiles) {
  return shape.batches * blocks_of(shape.m, int64_t{tiles.tile_m} * tiles.multicast_m) * tiles.multicast_m *
         blocks_of(shape.n, int64_t{tiles.tile_n} * tiles.multicast_n) * tiles.multicast_n;
}

// A cluster lies within one group of multiprocessors, and large ones do not fill those evenly.
int64_t blocks_in_a_wave(const Machine& machine, int cluster) {
  const int percent = cluster <= 2 ? 100 : cluster == 3 ? 89 : cluster == 6 ? 78 : 91;
  return std::max(machine.multiprocessors() * percent / 100, 1);
}

std::vector<MatmulTiles> tile_shapes() {
  std::vector<MatmulTiles> shapes;
  for (const int n : {32, 64, 96, 128, 192}) shapes.push_back({{64, n, 1}});
  for (const int n : {32, 64, 96, 128, 160, 192, 256}) shapes.push_back({{128, n, 2}});
  for (const int n : {64, 96, 128}) shapes.push_back({{256, n, 2}});
  for (const int n : {64, 128, 192, 256}) shapes.push_back({{64, n, 2, true}});
  for (const int n : {64, 96, 128, 160, 192}) shapes.push_back({{128, n, 2, true}});
  return shapes;
}

bool is_sensible_multicast(const MatmulShape& shape, const MatmulTiles& tiles, int cluster) {
  const int multiprocessors = shape.machine.multiprocessors();
  const int64_t blocks = tile_count(shape, tiles) * tiles.split_k;
  const int64_t rows = blocks_of(shape.m, tiles.tile_m), columns = blocks_of(shape.n, tiles.tile_n);
  if (cluster > shape.machine.target->largest_cluster || tiles.resident > 1 || shape.k_tiles < 4 ||
      blocks < multiprocessors / 3)
    return false;
  if ((shape.transposed_b && tiles.multicast_m > 1) || (tiles.gated && tiles.multicast_m > 2)) return false;
  // Only pairs fill the GPU. Larger clusters pay where one wave runs long.
  if (cluster > 2 && (blocks > multiprocessors || shape.k_tiles < 8 * tiles.split_k)) return false;
  const auto wastes = [](int64_t count, int side) { return blocks_of(count, side) * side * 4 > count * 5; };
  return !wastes(rows, tiles.multicast_m) && !wastes(columns, tiles.multicast_n);
}

bool is_sensible(const MatmulShape& shape, const MatmulTiles& tiles) {
  const MatmulLayout layout{tiles};
  const int64_t count = tile_count(shape, tiles), multiprocessors = shape.machine.multiprocessors();
  if (shape.transposed_b && tiles.tile_n % panel_width(shape.dtype) != 0) return false;
  // Each stage has sums of its own, and one consumer's additions should hide behind the other's products.
  if (tiles.splits_floats &&
      (layout.row_blocks > 1 || layout.sums > 64 || tiles.ping_pong || tiles.resident > 1))
    return false;
  if (layout.out_n % 32 != 0) return false;
  if (tiles.resident == 2 && layout.sums > (tiles.groups == 1 ? 96 : 48)) return false;  // it would spill
  if (layout.sums > 128 && !shape.tma_store) return false;
  // A prologue holds the left operand in registers.
  if (shape.prologue_cost > 0 && layout.sums > (tiles.resident == 1 ? 128 : tiles.groups == 1 ? 64 : 0))
    return false;
  if (tiles.tile_n >= 2 * std::max<int64_t>(shape.n, 64) ||
      tiles.tile_m >= 2 * std::max<int64_t>(shape.m, 64))
    return false;
  if (tiles.ping_pong && count <= multiprocessors) return false;
  if (layout.multicast > 1 && !is_sensible_multicast(shape, tiles, layout.cluster)) return false;
  if (tiles.split_k == 1) return true;
  return !tiles.ping_pong && layout.row_blocks == 1 && tiles.split_k <= layout.warps &&
         shape.least_k_tiles >= 2 * int64_t{tiles.split_k} &&
         count * tiles.split_k <= multiprocessors * tiles.resident;
}

}  // namespace

bool divide_shared_memory(const MatmulShape& shape, MatmulTiles& tiles) {
  constexpr int kPlenty = 5;
  const int most_stages = tiles.splits_floats ? 8 : 12;
  const int64_t rounds =
      blocks_of(tile_count(shape, tiles), int64_t{shape.machine.multiprocessors()} * tiles.resident);
  const int useful =
      static_cast<int>(std::clamp<int64_t>(blocks_of(shape.k_tiles, tiles.split_k) * rounds, 2, most_stages));
  const auto with_stages = [&](MatmulTiles block) {
    block.stages = 0;
    const MatmulLayout bare{block};
    block.stages =
        std::min((shape.machine.shared_bytes_for(block.resident) - bare.bytes) / bare.stage_bytes, useful);
    return block;
  };
  const int strips = MatmulLayout{tiles}.strips;
  tiles.column_operands = shape.column_operands, tiles.result_bytes = shape.result_bytes;
  tiles.a_panels = shape.a_panels;
  if (shape.prologue_operands > 0) {
    tiles.prologue_operands = shape.prologue_operands;
    tiles.prologue_columns =
        static_cast<int>(blocks_of(shape.k_tiles, tiles.split_k)) * panel_width(shape.dtype);
  }
  tiles.strip_buffers = shape.tma_store ? strips : 0;
  tiles.stores_directly = shape.tma_store && rounds == 1 && !tiles.ping_pong;
  tiles = with_stages(tiles);
  // Partial sums in the ring cost a barrier across the cluster, and may buy stages.
  if (MatmulTiles reusing = tiles; tiles.split_k > 1 && tiles.stages < kPlenty) {
    reusing.ring_reuse = RingReuse::PartialSums;
    reusing = with_stages(reusing);
    if (reusing.stages > tiles.stages && MatmulLayout{reusing}.is_valid) tiles = reusing;
  }
  // Results can leave through fewer buffers, in turn, where that buys a stage.
  for (MatmulTiles fewer = tiles; --fewer.strip_buffers >= 2 && !shape.tile_operand && tiles.split_k == 1;) {
    fewer = with_stages(fewer);
    if (strips % fewer.strip_buffers == 0 && tiles.stages < kPlenty && fewer.stages > tiles.stages)
      tiles = fewer;
  }
  return tiles.stages >= (shape.k_tiles <= 2 ? 2 : std::min(useful, 3));
}

// Keys that agree up to the semicolon are alike enough to share an entry of the shipped table.
std::string to_string(const MatmulShape& shape) {
  constexpr int64_t kManyRows = 65536;
  const auto step =
      std::max<int64_t>(static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(shape.m))) / 4, 64);
  const int64_t rows = shape.m > kManyRows / 2 ? kManyRows : blocks_of(shape.m, step) * step;
  return formatted(
      "{} {}-bit{} {}x{}x{}x{}{}{}{}{}{}{}; rows={}{} columns={} cost={} {}",
      shape.convolution ? "convolution" : "matmul", bits_of(shape.dtype),
      shape.splits_floats()                        ? " split"
      : shape.result_bytes == size_of(shape.dtype) ? ""
                                                   : formatted(" to {}", 8 * shape.result_bytes),
      shape.batches, rows, shape.n, shape.k_tiles * panel_width(shape.dtype),
      shape.transposed_b ? " transposed" : "", shape.tma_store ? "" : " scattered",
      shape.tile_operand ? " residual" : "", shape.gated ? " gated" : "",
      shape.epilogue_cost >= 8 && !shape.tile_operand ? " activation" : "",
      shape.prologue_cost > 0
          ? formatted(" prologue={},{},{}", shape.prologue_cost, shape.prologue_operands, shape.a_panels)
          : "",
      shape.m, shape.normed ? " normed" : "", shape.column_operands, shape.epilogue_cost, shape.dtype);
}

std::string to_string(const MatmulTiles& tiles) {
  const bool multicasts = tiles.multicast_m * tiles.multicast_n > 1;
  return formatted("{}x{}{}{}{}{}{}", tiles.tile_m, tiles.tile_n, tiles.gated ? "_gated" : "",
                   tiles.ping_pong ? "_pingpong" : "", tiles.resident > 1 ? "_paired" : "",
                   tiles.split_k > 1 ? formatted("_split{}", tiles.split_k) : "",
                   multicasts ? formatted("_multicast{}x{}", tiles.multicast_m, tiles.multicast_n) : "");
}

std::vector<MatmulTiles> matmul_candidates(const MatmulShape& shape) {
  std::vector<MatmulTiles> candidates;
  for (MatmulTiles tiles : tile_shapes()) {
    tiles.gated = shape.gated, tiles.splits_floats = shape.splits_floats();
    for (const int resident : {1, 2}) {
      for (const int split_k : {1, 2, 3, 4, 6, 8}) {
        for (const auto& [along_m, along_n] : kMulticasts) {
          tiles.resident = resident, tiles.split_k = split_k, tiles.multicast_m = along_m,
          tiles.multicast_n = along_n;
          if (MatmulTiles filled = tiles; is_sensible(shape, filled) && divide_shared_memory(shape, filled))
            candidates.push_back(filled);
        }
      }
    }
  }
  return candidates;
}

// It counts the clocks of the busiest multiprocessor.
double estimate_seconds(const MatmulShape& shape, const MatmulTiles& tiles, const MatmulCosts& costs) {
  const auto real = [](int64_t value) { return static_cast<double>(value); };
  // Limits that are close to each other add up in part.
  const auto slowest = [](double a, double b) { return std::pow(std::pow(a, 4) + std::pow(b, 4), 0.25); };
  const Machine& machine = shape.machine;
  const MatmulLayout layout{tiles};
  const double m = tiles.tile_m, n = tiles.tile_n, panel = panel_width(shape.dtype);
  const double a_rows = m * tiles.a_panels;
  const int64_t blocks = tile_count(shape, tiles) * tiles.split_k;
  const double rounds = real(blocks_of(blocks, blocks_in_a_wave(machine, layout.cluster)));
  const double k_tiles = real(blocks_of(shape.k_tiles, tiles.split_k));
  const double busy = std::min(1.0, real(blocks) / machine.multiprocessors());

  // Each wgmma reads 64 rows of a, and all of b, from shared memory.
  constexpr double kSplitStage = 300;  // to split a, and to add the stage's sums
  const double products = tiles.splits_floats ? 3 : 1;
  const double shared = (a_rows + products * m * n / 64 + (products - 1) * n) * MatmulLayout::row_bytes /
                            machine.target->card.shared_rate +
                        costs.store_row * (a_rows + n);
  const double product_clocks =
      std::max(products * m * n * MatmulLayout::row_bytes / machine.target->card.half_flops, shared) +
      (tiles.splits_floats ? kSplitStage / tiles.groups : 0);
  // A prologue's instructions issue beside the products, and hide the better the more warpgroups multiply.
  constexpr double kLanes = 128, kExposedPrologue = 0.6;
  const double prologue = m * panel / kLanes * shape.prologue_cost;
  const double multiply =
      std::max(product_clocks, prologue) + std::min(product_clocks, prologue) * kExposedPrologue /
                                               (layout.tile_groups * (rounds > 1 ? tiles.resident : 1));
  const auto fetched = [](double rows, double unshared, int sharers) {
    return rows * (unshared + (1 - unshared) / sharers);
  };
  const double fetch = (fetched(a_rows, costs.unshared_a, tiles.multicast_n) +
                        fetched(n, costs.unshared_b, tiles.multicast_m)) *
                       (costs.fetch_row + costs.fetch_row_busy * busy);
  const double latency =
      costs.barriers + costs.load_latency / (tiles.stages - 1) / (rounds > 1 ? tiles.resident : 1);
  const bool starves = tiles.stages <= 3 && k_tiles > 3 && tiles.resident == 1;
  const double loop =
      k_tiles * slowest(slowest(multiply, fetch), latency) * (starves ? costs.starved_slowdown : 1);
  const double epilogue = m * layout.out_n *
                          ((shape.tma_store ? costs.tma_result : costs.scattered_result) +
                           costs.instruction * shape.epilogue_cost);
  const double hidden = rounds > 1 && (tiles.ping_pong || tiles.resident > 1) ? std::min(loop, epilogue) : 0;
  const double cold_weights = rounds == 1 ? std::max(k_tiles - tiles.stages, 0.0) * n * costs.cold_row : 0;
  const double work = rounds * (loop + epilogue - costs.hidden_share * hidden) + hidden + cold_weights;

  constexpr double kUsualTaps = 9;
  const double row_bytes =
      real(shape.n * (shape.tile_operand ? 2 : 1) * shape.result_bytes) +
      real(shape.k_tiles * tiles.a_panels) * MatmulLayout::row_bytes / (shape.convolution ? kUsualTaps : 1);
  const double memory = real(shape.batches * shape.m) * row_bytes / costs.memory_bytes_per_clock;
  const bool blocks_next =
      layout.bytes > machine.target->shared_bytes / 2 && blocks > machine.multiprocessors() / 2;
  const double start = costs.start + costs.start_busy * busy + (blocks_next ? costs.blocked_next : 0) +
                       (layout.multicast > 1 ? costs.multicast_start : 0) +
                       (tiles.split_k > 1 ? costs.split_part * tiles.split_k + costs.split_sum * m * n : 0);
  return machine.seconds_of(start + slowest(work, memory));
}

}  // namespace ingot::codegen
