// Which tiles a block of the Hopper matmul computes. Blocks are persistent, unless the layout has one tile.
#pragma once

#include "common/tiles_sm90.cuh"
#include "matmul/sm90_layout.h"
#include "matmul/tile_order.cuh"

namespace ingot {

struct Tile {
  int m, n, batch;
};

// Under split-k, the part of k whose block finishes this strip of this warp.
template <class Config>
INGOT_DEVICE u32 finisher_of(u32 warp, int strip) {
  return (warp * Config::layout.strips + strip) % Config::layout.split_k;
}

// How many strips of this warp the block with that part of k finishes.
template <class Config>
INGOT_DEVICE u32 strips_finished(u32 warp, u32 part) {
  u32 count = 0;
  INGOT_UNROLL
  for (int strip = 0; strip < Config::layout.strips; ++strip)
    count += finisher_of<Config>(warp, strip) == part ? 1 : 0;
  return count;
}

// A cluster has a set of blocks for each part of k. Those of a set have neighbouring tiles, and share loads.
template <class Config>
struct TileScheduler {
  static constexpr int kAlongM = Config::layout.multicast_m, kAlongN = Config::layout.multicast_n,
                       kSet = kAlongM * kAlongN;

  u32 rank, part, first_unit, unit_stride, units, units_m, units_n;
  u32 first_k_tile, k_tiles;
  bool backwards;

  template <class Problem>
  INGOT_DEVICE explicit TileScheduler(const Problem& problem) : backwards(problem.backwards()) {
    constexpr u32 kCluster = Config::layout.cluster, kParts = Config::layout.split_k;
    rank = block_index() % kCluster;
    first_unit = block_index() / kCluster;
    unit_stride = problem.blocks() / kCluster;
    units_m = blocks_of<u32>(problem.live(), Config::layout.tile_m * kAlongM);
    units_n = blocks_of<u32>(problem.n(), Config::layout.out_n * kAlongN);
    units = units_m * units_n * problem.batches();
    part = rank / kSet;
    const u32 all = problem.k_tiles();
    first_k_tile = all * part / kParts;
    k_tiles = all % kParts == 0 ? all / kParts : all * (part + 1) / kParts - first_k_tile;
  }

  INGOT_DEVICE Tile tile(u32 unit) const {
    const TilePlace place = banded_tile<8 / kAlongM>(backwards ? units - 1 - unit : unit, units_m, units_n);
    const u32 row = place.row * kAlongM + row_in_set(), column = place.column * kAlongN + column_in_set();
    return {static_cast<int>(row * Config::layout.tile_m), static_cast<int>(column * Config::layout.out_n),
            static_cast<int>(place.batch)};
  }

  INGOT_DEVICE u32 row_in_set() const { return rank % kAlongM; }
  INGOT_DEVICE u32 column_in_set() const { return rank / kAlongM % kAlongN; }
  // The blocks that need the same a as this one, and the same b, as a bit for each rank.
  INGOT_DEVICE u16 sharers_of_a() const {
    constexpr u32 kFirstRow = ((1 << kSet) - 1) / ((1 << kAlongM) - 1);
    return kFirstRow << (rank - column_in_set() * kAlongM);
  }
  INGOT_DEVICE u16 sharers_of_b() const { return ((1 << kAlongM) - 1) << (rank - row_in_set()); }
  // The block with the same tile, and another part of k.
  INGOT_DEVICE u32 rank_with(u32 other_part) const { return other_part * kSet + rank % kSet; }
  INGOT_DEVICE u32 all_k_tiles() const { return blocks_of<u32>(units - first_unit, unit_stride) * k_tiles; }
};

}  // namespace ingot
