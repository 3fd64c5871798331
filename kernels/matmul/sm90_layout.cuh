// How the Hopper matmul divides its work and its shared memory.
#pragma once

#include "matmul/tile_order.cuh"
#include "tiles_sm90.cuh"

namespace ingot {

template <class Config>
struct MatmulLayout {
  // Warpgroups either split the rows of one tile or, in ping-pong, take tiles in turn, so that one's epilogue
  // hides behind the other's multiplications.
  static constexpr int tile_groups = Config::ping_pong ? 1 : Config::groups;
  static constexpr int row_blocks = Config::tile_m / tile_groups / 64;
  static constexpr int warps = Config::groups * 4;
  // A team's blocks have neighbouring tiles, and each loads a share of their common operands for all. A
  // cluster has a team for each part of k.
  static constexpr int team = Config::team_m * Config::team_n;
  static constexpr int cluster = team * Config::split_k;

  // With a gate, the first half of a tile's columns are the matmul's and the second half the gate's. So a
  // thread has both sums for each of its results.
  static constexpr int out_n = Config::gated ? Config::tile_n / 2 : Config::tile_n;

  static constexpr int a_bytes = Config::tile_m * kRowBytes, b_bytes = Config::tile_n * kRowBytes;
  static constexpr int stage_bytes = a_bytes + b_bytes;
  // Each warp stores its results in strips of 16 rows, through buffers of its own.
  static constexpr int strip_width = out_n % 64 == 0 ? 64 : 32, strip_bytes = 16 * strip_width * 2;
  static constexpr int strips = row_blocks * out_n / strip_width;
  static constexpr int partial_bytes = 16 * Config::tile_n * 4;  // one warp's sums

  // Under split-k each block finishes the rows of some neighbouring warps, which have a scheduler each.
  static constexpr int finishing_warps = blocks_of(warps, Config::split_k);
  static INGOT_DEVICE u32 finisher_of(u32 warp) { return warp * Config::split_k / warps; }

  // Offsets. Codegen adds up the same parts, and the kernel checks that it agrees. A block with one tile may
  // use the ring's memory again: for its partial sums, or if it attends, for its strips.
  static constexpr int ring_bytes = Config::stages * stage_bytes;
  static constexpr int strips_bytes = finishing_warps * Config::strip_buffers * strip_bytes;
  static constexpr int partials_bytes = finishing_warps * (Config::split_k - 1) * partial_bytes;
  static constexpr int reused_bytes = !Config::reuses_ring ? 0
                                      : Config::attends    ? strips_bytes
                                                           : partials_bytes;
  static constexpr int strip_buffers = Config::reuses_ring && Config::attends ? 0 : ring_bytes;
  static constexpr int partials = Config::reuses_ring ? 0 : ring_bytes + strips_bytes;
  static constexpr int columns = ring_bytes + strips_bytes + partials_bytes - reused_bytes;
  static constexpr int full = columns + Config::groups * Config::column_operands * out_n * 4;
  static constexpr int empty = full + 8 * Config::stages;
  static constexpr int turn = empty + 8 * Config::stages;
  static constexpr int tile_operand_landed = turn + 8 * 2;
  static constexpr int partials_landed = tile_operand_landed + 8 * warps;
  static constexpr int votes = partials_landed + 8 * warps;
  static_assert(votes + 4 * warps <= Config::shared_bytes && reused_bytes <= ring_bytes);
  static_assert(Config::split_k == 1 || (row_blocks == 1 && !Config::ping_pong));
};

struct Tile {
  int m, n, batch;
};

// A cluster works through units: a tile, or the tiles of a team.
template <class Config>
struct Schedule {
  u32 rank, part, first_unit, unit_stride, units, units_m, units_n;
  u32 first_step, steps;  // of 64 along k
  bool backwards;

  template <class Problem>
  INGOT_DEVICE explicit Schedule(const Problem& problem) : backwards(problem.backwards()) {
    constexpr u32 kCluster = MatmulLayout<Config>::cluster;
    rank = block_index() % kCluster;
    first_unit = block_index() / kCluster;
    unit_stride = block_count() / kCluster;
    units_m = blocks_of<u32>(problem.live(), Config::tile_m * Config::team_m);
    units_n = blocks_of<u32>(problem.n(), MatmulLayout<Config>::out_n * Config::team_n);
    units = units_m * units_n * problem.batches();
    part = rank / MatmulLayout<Config>::team;
    const u32 all_steps = problem.steps();
    first_step = all_steps * part / Config::split_k;
    steps = all_steps * (part + 1) / Config::split_k - first_step;
  }

  INGOT_DEVICE Tile tile(u32 unit) const {
    const TilePlace place =
        banded_tile<8 / Config::team_m>(backwards ? units - 1 - unit : unit, units_m, units_n);
    const u32 row = place.row * Config::team_m + team_row();
    const u32 column = place.column * Config::team_n + team_column();
    return {static_cast<int>(row * Config::tile_m), static_cast<int>(column * MatmulLayout<Config>::out_n),
            static_cast<int>(place.batch)};
  }

  INGOT_DEVICE u32 team_row() const { return rank % Config::team_m; }
  INGOT_DEVICE u32 team_column() const { return rank / Config::team_m % Config::team_n; }
  // The blocks that need the same a as this one, and the same b, as a bit for each rank.
  INGOT_DEVICE u16 sharers_of_a() const {
    constexpr u32 kFirstRow = ((1 << MatmulLayout<Config>::team) - 1) / ((1 << Config::team_m) - 1);
    return kFirstRow << (rank - team_column() * Config::team_m);
  }
  INGOT_DEVICE u16 sharers_of_b() const { return ((1 << Config::team_m) - 1) << (rank - team_row()); }
  // The block with the same tile, and another part of k.
  INGOT_DEVICE u32 rank_with(u32 other_part) const {
    return other_part * MatmulLayout<Config>::team + rank % MatmulLayout<Config>::team;
  }
  // How many stages of the ring are filled for a second time or later. It is negative if the ring has spares.
  INGOT_DEVICE int refills() const {
    return static_cast<int>(blocks_of<u32>(units - first_unit, unit_stride) * steps) - Config::stages;
  }
};

}  // namespace ingot
