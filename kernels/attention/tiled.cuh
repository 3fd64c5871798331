// Attention for every GPU and type that does not use wgmma. Each warp or wave owns 16 queries, while keys and
// values pass through two stages. `Cores` is as in attention/sm80.cuh.
#pragma once

#include "attention/query_block.cuh"

namespace ingot {

// Rows of one operand, at an offset in shared memory. The padding spreads the rows that are read together
// over all banks.
template <class Config, int kRows, int kColumns, int kPadding = 16>
struct PaddedTile {
  using Element = typename Config::Element;
  static constexpr int row_bytes = kColumns * sizeof(Element), pitch = row_bytes + kPadding,
                       bytes = kRows * pitch;
  static constexpr int slots = blocks_of(kRows * row_bytes / 16, Config::threads);

  // `address(row, column)` points into global memory. Whatever lies outside it becomes zero.
  template <class Copies, class Index, class Address>
  static INGOT_DEVICE void load(Copies& copies, int first_slot, u32 stage, u32 to, Index first_row,
                                Index rows, Index columns, Address address) {
    constexpr int kChunks = row_bytes / 16;
    INGOT_UNROLL
    for (int i = 0; i < kRows * kChunks; i += Config::threads) {
      u32 at = i + thread_index();
      if (Copies::fills_every_slot && i + Config::threads > kRows * kChunks)
        at = smaller<u32>(at, kRows * kChunks - 1);
      const u32 row = at / kChunks, byte = at % kChunks * 16;
      const Index column = byte / sizeof(Element);
      const u32 present = first_row + row < rows ? bytes_before<Element>(column, columns) : 0;
      if (Copies::fills_every_slot || row < kRows)
        copies.start(first_slot + i / Config::threads, stage, to + row * pitch + byte,
                     present > 0 ? address(first_row + row, column) : address(0, 0), present);
    }
  }

  // For an operand's `load`.
  static INGOT_DEVICE auto block(u32 tile, u32 first_row, u32 first_byte) {
    return [=](u32 row, u32 byte) { return tile + (first_row + row) * pitch + first_byte + byte; };
  }
};

template <class Cores, class Config, class Problem>
INGOT_DEVICE void tiled_attention(const Problem& problem) {
  using Index = typename Problem::Index;
  using Lanes = typename Cores::Lanes;
  constexpr int kQueries = Config::threads / Lanes::width * 16, kKeys = Config::tile_keys;
  using Queries = typename Cores::Queries;
  using Keys = PaddedTile<Config, kKeys, Config::head_size, Cores::step_bytes / 2>;
  using Values = PaddedTile<Config, kKeys, Config::value_size>;
  static_assert(Queries::bytes + 2 * (Keys::bytes + Values::bytes) <=
                Config::shared_bytes - Config::list_bytes);
  using Block = QueryBlock<Config, kQueries, Lanes>;
  Block block(problem, Block::own_index(problem));
  if (block.is_idle()) return;
  Queries queries;
  typename Cores::template Copies<Keys::slots + Values::slots> copies;
  const auto stage = [&](u32 tile) { return Queries::bytes + tile % 2 * (Keys::bytes + Values::bytes); };
  const auto load_tile = [&](u32 tile) {
    const Index first = block.key_start + block.first_key_of(tile), end = block.key_start + block.keys;
    Keys::load(copies, 0, stage(tile), 0, first, end, problem.head_size(), [&](Index row, Index column) {
      return problem.k() + problem.k_offset(block.batch, block.head, row, column);
    });
    const Index columns = problem.value_size() - smaller<Index>(block.first_column, problem.value_size());
    Values::load(
        copies, Keys::slots, stage(tile), Keys::bytes, first, end, columns, [&](Index row, Index column) {
          return problem.v() + problem.v_offset(block.batch, block.head, row, block.first_column + column);
        });
    copies.commit();
  };
  let_later_kernels_start();
  wait_for_earlier_kernels();
  block.apply_layout(problem);
  if (!block.may_have_no_tiles || block.tiles > 0) {
    queries.load(Index{block.query_start + block.first_query}, Index{block.query_start + block.queries},
                 problem.head_size(), [&](Index row, Index column) {
                   return problem.q() + problem.q_offset(block.batch, block.head, row, column);
                 });
    load_tile(0);
  }

  float sums[Config::value_size / 16 * Lanes::held] = {};
  RunningSoftmax<Config, typename Cores::ValueLanes> softmax;
  INGOT_ROLLED
  for (u32 tile = 0; tile < block.tiles; ++tile) {
    copies.template wait<0>();
    sync_block();
    if (tile + 1 < block.tiles) load_tile(tile + 1);
    float scores[kKeys / 16 * Lanes::held] = {};
    INGOT_UNROLL
    for (int byte = 0; byte < Keys::row_bytes; byte += Cores::step_bytes) {
      const auto a = queries.operand(byte);
      typename Cores::template Operand<false> b;
      INGOT_UNROLL
      for (int key = 0; key < kKeys; key += 16) {
        b.load(Keys::block(stage(tile), key, byte));
        Cores::multiply(scores + key / 16 * Lanes::held, a, b);
      }
    }
    block.mask(problem, scores, tile, tile + 1 == block.tiles);
    softmax.update(scores, sums);
    Cores::template weigh_values<Values>(sums, scores, stage(tile) + Keys::bytes);
  }
  block.write(problem, sums, softmax);
}

}  // namespace ingot
