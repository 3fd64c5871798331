// What attention/tiled.cuh needs of cp.async and mma.
#pragma once

#include "attention/tiled.cuh"
#include "common/cores_sm80.cuh"

namespace ingot {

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

template <class Config, class Values>
INGOT_DEVICE void weigh_values_by_mma(float (&sums)[Config::value_size / 2],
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

template <class Config>
struct AmpereAttention : AmpereCores<Config> {
  using ValueLanes = WarpLanes;  // how the weighted values lie

  // The block's queries. They are ready once the first tile of keys is.
  struct Queries {
    using Tile = PaddedTile<Config, Config::threads / 2, Config::head_size>;
    static constexpr int bytes = Tile::bytes;  // at the start of shared memory

    template <class Index, class Address>
    INGOT_DEVICE void load(Index first_row, Index rows, Index columns, Address address) {
      typename AmpereCores<Config>::template Copies<Tile::slots> copies;
      Tile::load(copies, 0, 0, 0, first_row, rows, columns, address);
    }

    INGOT_DEVICE Fragment<Config, true> operand(int byte) const {
      Fragment<Config, true> a;
      a.load(Tile::block(0, thread_index() / 32 * 16, byte));
      return a;
    }
  };

  // sums += weights values, for the values at `tile` in shared memory.
  template <class Values>
  static INGOT_DEVICE void weigh_values(float (&sums)[Config::value_size / 2],
                                        const float (&weights)[Config::tile_keys / 2], u32 tile) {
    if constexpr (Config::arithmetic == Arithmetic::Ieee) {
      weigh_values_exactly<Config, Values>(sums, weights, tile);
    } else {
      weigh_values_by_mma<Config, Values>(sums, weights, tile);
    }
  }
};

template <class Config, class Problem>
INGOT_DEVICE void attention(const Problem& problem) {
  tiled_attention<AmpereAttention<Config>, Config>(problem);
}

}  // namespace ingot
