// Attention on cp.async: Ampere's kernel for halves, and every GPU's for fp32. Each warp owns 16
// queries, while keys and values pass through two stages.
#pragma once

#include "attention/query_block.cuh"
#include "fragments_sm80.cuh"

namespace ingot {

// Rows of one operand, at an offset in shared memory. The spare 16 bytes spread any eight rows over all
// banks.
template <class Config, int kRows, int kColumns>
struct PaddedTile {
  using Element = typename Config::Element;
  static constexpr int row_bytes = kColumns * sizeof(Element), pitch = row_bytes + 16, bytes = kRows * pitch;

  // `address(row, column)` points into global memory. Whatever lies outside it becomes zero.
  template <class Index, class Address>
  static INGOT_DEVICE void load(u32 to, Index first_row, Index rows, Index columns, Address address) {
    constexpr int kChunks = row_bytes / 16;
    INGOT_UNROLL
    for (int i = 0; i < kRows * kChunks; i += Config::threads) {
      const u32 at = i + thread_index(), row = at / kChunks, byte = at % kChunks * 16;
      const Index column = byte / sizeof(Element);
      const u32 present = first_row + row < rows ? bytes_before<Element>(column, columns) : 0;
      if (row < kRows)
        copy_async(shared_address(shared_memory()) + to + row * pitch + byte,
                   present > 0 ? address(first_row + row, column) : address(0, 0), present);
    }
  }

  // For Fragment::load.
  static INGOT_DEVICE auto block(u32 tile, u32 first_row, u32 first_byte) {
    return [=](u32 row, u32 byte) { return tile + (first_row + row) * pitch + first_byte + byte; };
  }
};

// Without tensor cores, the four threads that share a row hand each other their weights.
template <class Config, class Values>
INGOT_DEVICE void weigh_values_exactly(float (&sums)[Config::value_size / 2],
                                       const float (&weights)[Config::tile_keys / 2], u32 tile) {
  const u32 place = thread_index() % 4;
  INGOT_ROLLED
  for (int partner = 0; partner < 4; ++partner) {
    INGOT_UNROLL
    for (int i = 0; i < Config::tile_keys / 4; ++i) {
      const float* pair = weights + i / 2 * 4 + i % 2;
      const float upper = shuffle_xor(pair[0], partner), lower = shuffle_xor(pair[2], partner);
      const u32 key = i / 2 * 8 + (place ^ partner) * 2 + i % 2;
      INGOT_UNROLL
      for (int j = 0; j < Config::value_size / 2; j += 4) {
        const auto values = load_shared<Vec<float, 2>>(tile + key * Values::pitch + (j + place) * 8);
        sums[j] += upper * values.lane[0], sums[j + 1] += upper * values.lane[1];
        sums[j + 2] += lower * values.lane[0], sums[j + 3] += lower * values.lane[1];
      }
    }
  }
}

// sums += weights values, where the weights are in the layout of mma's results.
template <class Config, class Values>
INGOT_DEVICE void weigh_values(float (&sums)[Config::value_size / 2],
                               const float (&weights)[Config::tile_keys / 2], u32 tile) {
  using Element = typename Config::Element;
  constexpr int kDepth = 32 / sizeof(Element);
  const u32 lane = thread_index() % 32;
  INGOT_UNROLL
  for (int key = 0; key < Config::tile_keys; key += kDepth) {
    const float* mine = weights + key / 2;
    Fragment<Config, true> a;
    Fragment<Config, false> b;
    INGOT_UNROLL
    for (int i = 0; i < 4; ++i) {
      if constexpr (is_half<Element>) {
        a.main[i] = pack_halves<Element>(mine[2 * i], mine[2 * i + 1]);
      } else {
        a.set(i, mine[i % 2 * 2 + i / 2]);  // even keys first, and the values below in the same order
      }
    }
    INGOT_UNROLL
    for (int column = 0; column < Config::value_size; column += 16) {
      if constexpr (is_half<Element>) {
        load_matrices_transposed(b.main, shared_address(shared_memory()) + tile +
                                             (key + lane / 16 * 8 + lane % 8) * Values::pitch +
                                             (column + lane / 8 % 2 * 8) * 2);
      } else {
        const u32 first = tile + (key + lane % 4 * 2) * Values::pitch + (column + lane / 4) * 4;
        INGOT_UNROLL
        for (int i = 0; i < 4; ++i) b.set(i, load_shared<float>(first + i / 2 * Values::pitch + i % 2 * 32));
      }
      multiply_fragments(sums + column / 2, a, b);
    }
  }
}

template <class Config, class Problem>
INGOT_DEVICE void attention(const Problem& problem) {
  using Index = typename Problem::Index;
  constexpr int kQueries = Config::threads / 2, kKeys = Config::tile_keys;
  using Queries = PaddedTile<Config, kQueries, Config::head_size>;
  using Keys = PaddedTile<Config, kKeys, Config::head_size>;
  using Values = PaddedTile<Config, kKeys, Config::value_size>;
  static_assert(Queries::bytes + 2 * (Keys::bytes + Values::bytes) <=
                Config::shared_bytes - Config::list_bytes);
  QueryBlock<Config, kQueries> block(problem);
  if (block.is_idle()) return;
  const u32 first_row = thread_index() / 32 * 16;
  const auto stage = [&](u32 tile) { return Queries::bytes + tile % 2 * (Keys::bytes + Values::bytes); };
  const auto load_tile = [&](u32 tile) {
    const Index first = block.key_start + block.first_key_of(tile), end = block.key_start + block.keys;
    Keys::load(stage(tile), first, end, problem.head_size(), [&](Index row, Index column) {
      return problem.k() + problem.k_offset(block.batch, block.head, row, column);
    });
    const Index columns = problem.value_size() - smaller<Index>(block.first_column, problem.value_size());
    Values::load(stage(tile) + Keys::bytes, first, end, columns, [&](Index row, Index column) {
      return problem.v() + problem.v_offset(block.batch, block.head, row, block.first_column + column);
    });
    commit_copies();
  };
  let_later_kernels_start();
  wait_for_earlier_kernels();
  block.apply_layout(problem);
  if (!block.may_have_no_tiles || block.tiles > 0) {
    Queries::load(0, Index{block.query_start + block.first_query}, Index{block.query_start + block.queries},
                  problem.head_size(), [&](Index row, Index column) {
                    return problem.q() + problem.q_offset(block.batch, block.head, row, column);
                  });
    load_tile(0);
  }

  float sums[Config::value_size / 2] = {};
  RunningSoftmax<Config> softmax;
  INGOT_ROLLED
  for (u32 tile = 0; tile < block.tiles; ++tile) {
    wait_for_copies<0>();
    sync_block();
    if (tile + 1 < block.tiles) load_tile(tile + 1);
    float scores[kKeys / 2] = {};
    INGOT_UNROLL
    for (int byte = 0; byte < Queries::row_bytes; byte += 32) {
      Fragment<Config, true> a;
      Fragment<Config, false> b;
      a.load(Queries::block(0, first_row, byte));
      INGOT_UNROLL
      for (int key = 0; key < kKeys; key += 16) {
        b.load(Keys::block(stage(tile), key, byte));
        multiply_fragments(scores + key / 2, a, b);
      }
    }
    block.mask(problem, scores, tile, tile + 1 == block.tiles);
    softmax.update(scores, sums);
    if constexpr (Config::arithmetic == Arithmetic::Ieee) {
      weigh_values_exactly<Config, Values>(sums, scores, stage(tile) + Keys::bytes);
    } else {
      weigh_values<Config, Values>(sums, scores, stage(tile) + Keys::bytes);
    }
  }
  block.write(problem, sums, softmax);
}

}  // namespace ingot
