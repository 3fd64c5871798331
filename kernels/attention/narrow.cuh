// Attention in 8 bits on Hopper, on the tiles of narrow_operands.cuh. As in sm90.cuh, each warpgroup owns 64
// queries while keys and values pass through a ring.
//
// Sums of fp8 keep about 14 bits, which would drop the small weights of a long sequence. So each tile's
// products are summed on their own, in the registers that held its scores, and then added in fp32. The
// running sums are kept in the units of the latest tile, so that takes one multiply-add.
//
// Left alone, the groups would multiply at the same time, and then all leave the tensor cores idle. So they
// take turns, each from its values until it has started on its next keys.
#pragma once

#include "arch/sm90_wgmma_any.cuh"
#include "arch/sm90_wgmma_narrow.cuh"
#include "attention/query_block.cuh"
#include "common/tiles_sm90.cuh"

namespace ingot {

template <class Config, class Problem>
class NarrowAttention {
  static constexpr u32 kKeys = Config::tile_keys, kSums = Config::value_size / 2;
  static constexpr u32 kBoxBytes = 64 * kRowBytes, kStageBytes = 4 * kBoxBytes;
  static constexpr u32 kRing = Config::groups * kBoxBytes, kFull = kRing + Config::stages * kStageBytes,
                       kEmpty = kFull + 8 * Config::stages, kQueriesLanded = kEmpty + 8 * Config::stages;
  static_assert(kKeys == 128 && kQueriesLanded + 8 <= Config::shared_bytes);
  using Block = QueryBlock<Config, Config::groups * 64>;

  // Of one row. A weight is 2 to the power of its score less the origin.
  struct Row {
    float scale, top = -infinity(), origin = -infinity(), total = 0;
  };

 public:
  INGOT_DEVICE explicit NarrowAttention(const Problem& problem)
      : problem_(problem),
        shared_(shared_address(shared_memory())),
        warp_(warp_uniform(thread_index() / 32)),
        block_(problem, block_index()),
        matrix_(block_.batch * problem.heads() + block_.head),
        query_rows_(blocks_of(block_.queries, kKeys) * kKeys) {}

  INGOT_DEVICE void run() const {
    start();
    Row rows[2];
    INGOT_UNROLL
    for (u32 i = 0; i < 2; ++i) {
      const u32 query = block_.first_query + warp_ * 16 + WarpLanes::first_row() + i * 8;
      rows[i].scale = scale_at(smaller(query, block_.queries - 1)) * (Config::scale * 1.44269504F);
    }
    float work[kKeys / 2] = {}, sums[kSums] = {}, unit = 1;
    RingPosition<Config::stages> ring;
    const auto step = [&](u32 tile, auto is_last) {
      const float key_scale = scale_at(query_rows_ + 2 * tile),
                  value_scale = scale_at(query_rows_ + 2 * tile + 1);
      const u32 stage = shared_ + kRing + ring.stage * kStageBytes;
      barrier_wait(shared_ + kFull + 8 * ring.stage, ring.parity);
      multiply_keys(work, stage, tile > 0);
      if constexpr (is_last.value) block_.mask(problem_, work, tile, true);
      u32 weights[kKeys / 32][4];
      float decays[2];
      INGOT_UNROLL
      for (int i = 0; i < 2; ++i)
        decays[i] = weigh(rows[i], i, work, key_scale, weights) * (unit * fast_reciprocal(value_scale));
      unit = value_scale;
      // By now the other groups have left that tile.
      if (tile > 1) refill(tile - 2);
      await_turn();
      multiply_values(work, weights, stage + 2 * kBoxBytes);
      if (is_last.value && warp_ / 4 + 1 < Config::groups) end_turn();
      if (thread_index() % 32 == 0) barrier_arrive(shared_ + kEmpty + 8 * ring.stage);
      ring.advance();
      INGOT_UNROLL
      for (u32 i = 0; i < kSums; ++i) sums[i] = sums[i] * decays[WarpLanes::row_of(i)] + work[i];
    };
    if (warp_ / 4 + 1 == Config::groups) end_turn();
    barrier_wait(shared_ + kQueriesLanded, 0);
    INGOT_ROLLED
    for (u32 tile = 0; tile + 1 < block_.tiles; ++tile) step(tile, Flag<false>{});
    step(block_.tiles - 1, Flag<true>{});
    block_.write(problem_, sums,
                 RunningSoftmax<Config>{.total = {rows[0].total / unit, rows[1].total / unit}});
  }

 private:
  INGOT_DEVICE float scale_at(u32 i) const { return problem_.scales(matrix_, i).lane[0]; }

  INGOT_DEVICE void load_box(u32 to, u32 row, u32 barrier) const {
    tma_load(to, problem_.tiles, problem_.tiles_at(0, row, matrix_), barrier);
  }

  INGOT_DEVICE void start() const {
    if (warp_ == 0 && elect_one()) {
      prefetch_map(problem_.tiles);
      for (int stage = 0; stage < Config::stages; ++stage) {
        barrier_init(shared_ + kFull + 8 * stage, 1);
        barrier_init(shared_ + kEmpty + 8 * stage, Config::groups * 4);
      }
      barrier_init(shared_ + kQueriesLanded, 1);
      fence_barrier_init();
    }
    let_later_kernels_start();
    sync_block();
    wait_for_earlier_kernels();
    if (warp_ == 0 && elect_one()) {
      barrier_expect(shared_ + kQueriesLanded, kRing);
      for (u32 group = 0; group < Config::groups; ++group)
        load_box(shared_ + group * kBoxBytes, block_.first_query + group * 64, shared_ + kQueriesLanded);
      for (u32 tile = 0; tile < smaller<u32>(Config::stages, block_.tiles); ++tile) load_tile(tile);
    }
    sync_warp();
  }

  INGOT_DEVICE void load_tile(u32 tile) const {
    const u32 stage = tile % Config::stages, full = shared_ + kFull + 8 * stage;
    barrier_expect(full, kStageBytes);
    INGOT_UNROLL
    for (u32 box = 0; box < 4; ++box)
      load_box(shared_ + kRing + stage * kStageBytes + box * kBoxBytes, query_rows_ + (tile * 4 + box) * 64,
               full);
  }

  // Gives the stage of a finished tile to the next one that needs it.
  INGOT_DEVICE void refill(u32 finished) const {
    if (warp_ == 0 && finished + Config::stages < block_.tiles && elect_one()) {
      barrier_wait(shared_ + kEmpty + 8 * (finished % Config::stages), finished / Config::stages % 2);
      load_tile(finished + Config::stages);
    }
    sync_warp();
  }

  INGOT_DEVICE void await_turn() const { sync_threads(1 + warp_ / 4, 256); }
  INGOT_DEVICE void end_turn() const { signal_threads(1 + (warp_ / 4 + 1) % Config::groups, 256); }

  // This and the next start from what the registers hold, since zeros would cost an instruction each.
  INGOT_DEVICE void multiply_keys(float (&scores)[kKeys / 2], u32 keys, bool has_turn) const {
    i32 products[kKeys / 2];
    INGOT_UNROLL
    for (u32 i = 0; i < kKeys / 2; ++i) products[i] = __builtin_bit_cast(i32, scores[i]);
    const u64 a = describe(shared_ + warp_ / 4 * kBoxBytes), b = describe(keys);
    wgmma_fence();
    INGOT_UNROLL
    for (int i = 0; i < blocks_of(Config::head_size, 32); ++i)
      narrow_wgmma<q8>(products, moved(a, i * kNextColumns), moved(b, i * kNextColumns), i > 0);
    wgmma_commit();
    if (has_turn) end_turn();
    wgmma_wait<0>();
    pin_registers(products);
    INGOT_UNROLL
    for (u32 i = 0; i < kKeys / 2; ++i) scores[i] = static_cast<float>(products[i]);
  }

  static INGOT_DEVICE void multiply_values(float (&work)[kKeys / 2], const u32 (&weights)[kKeys / 32][4],
                                           u32 values) {
    auto& sums = reinterpret_cast<float(&)[kSums]>(work);
    wgmma_fence();
    INGOT_UNROLL
    for (u32 i = 0; i < kKeys / 32; ++i)
      held_wgmma<f8>(sums, weights[i], moved(describe(values), i * kNextColumns), i > 0);
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(sums);
  }

  // Turns one row's products into weights, of which the tile's greatest is 256. A tile far below the row's
  // top gets less, so that the sums cannot overflow. Gives the factor that brings earlier sums to the new
  // origin.
  static INGOT_DEVICE float weigh(Row& row, int half, float (&scores)[kKeys / 2], float key_scale,
                                  u32 (&weights)[kKeys / 32][4]) {
    constexpr float kGreatest = 8, kFarBelow = 24;  // as powers of two
    const auto score = [&](int j) -> float& { return scores[WarpLanes::index(half, j)]; };
    const float scale = row.scale * key_scale;
    float most = score(0);
    INGOT_UNROLL
    for (u32 j = 1; j < kKeys / 4; ++j) most = fmax(most, score(j));
    most = fmax(most, WarpLanes::partner(most, 1));
    most = fmax(most, WarpLanes::partner(most, 2)) * scale;
    row.top = fmax(row.top, most);
    const float origin = fmax(most, row.top - kFarBelow) - kGreatest, decay = fast_exp2(row.origin - origin);
    row.origin = origin, row.total *= decay;
    INGOT_UNROLL
    for (u32 j = 0; j < kKeys / 4; j += 4) {
      const auto four =
          each_lane<4>([&](int i) { return score(j + i) = fast_exp2(score(j + i) * scale - origin); });
      row.total += (four.lane[0] + four.lane[1]) + (four.lane[2] + four.lane[3]);
      weights[j / 8][j / 4 % 2 * 2 + half] = pack_words<f8>(four).lane[0];
    }
    return decay;
  }

  const Problem& problem_;
  u32 shared_, warp_;
  Block block_;
  u32 matrix_, query_rows_;
};

template <class Config, class Problem>
INGOT_DEVICE void narrow_attention(const Problem& problem) {
  NarrowAttention<Config, Problem>(problem).run();
}

}  // namespace ingot
