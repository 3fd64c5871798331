// attention/sm80.cuh, which documents these members, on AMD's matrix cores.
#pragma once

#include "attention/tiled.cuh"
#include "common/cores_cdna.cuh"

namespace ingot {

template <class Config>
struct CdnaAttention : CdnaCores<Config> {
  using Cores = CdnaCores<Config>;
  using Element = typename Config::Element;
  using Lanes = typename Cores::Lanes;
  using Left = typename Cores::template Operand<true>;

  // Values are wanted by column, and no read transposes them. So a lane reads kGroup neighbouring columns of
  // each of its four keys, and gives one column to each of kGroup products.
  static constexpr int kGroup = widest_access<Config::value_size / 16> < 8 / sizeof(Element)
                                    ? widest_access<Config::value_size / 16>
                                    : 8 / sizeof(Element);
  using ValueLanes = WaveLanes<4 * kGroup>;

  // In registers, of which there are more than of shared memory.
  class Queries {
   public:
    static constexpr int bytes = 0;

    template <class Index, class Address>
    INGOT_DEVICE void load(Index first_row, Index rows, Index columns, Address address) {
      const Index row = first_row + thread_index() / 64 * 16 + Lanes::first_row();
      INGOT_UNROLL
      for (u32 step = 0; step < kSteps; ++step) {
        const Index column = (step * Cores::step_bytes + Lanes::first_column() * 4) / sizeof(Element);
        const u32 present = row < rows ? bytes_before<Element>(column, columns) : 0;
        steps_[step] = __builtin_bit_cast(Left, load_chunk<Config::ragged>(address(row, column), present));
      }
    }

    INGOT_DEVICE Left operand(int byte) const { return steps_[byte / Cores::step_bytes]; }

   private:
    static constexpr u32 kSteps = Config::head_size * sizeof(Element) / Cores::step_bytes;
    Left steps_[kSteps];
  };

  template <class Values>
  static INGOT_DEVICE void weigh_values(float (&sums)[Config::value_size / 4],
                                        const float (&weights)[Config::tile_keys / 4], u32 tile) {
    using Four = Vec<typename Cores::Quarter, is_half<Element> ? 1 : 4>;
    INGOT_UNROLL
    for (int key = 0; key < Config::tile_keys; key += 16) {
      const auto a = __builtin_bit_cast(
          Four, each_lane<4>([&](int i) { return convert<Element>(weights[key / 4 + i]); }));
      INGOT_UNROLL
      for (int column = 0; column < Config::value_size; column += 16 * kGroup) {
        const u32 first = tile + (key + Lanes::first_column()) * Values::pitch +
                          (column + Lanes::first_row() * kGroup) * sizeof(Element);
        const auto rows =
            each_lane<4>([&](int i) { return load_shared<Vec<Element, kGroup>>(first + i * Values::pitch); });
        INGOT_UNROLL
        for (int j = 0; j < kGroup; ++j) {
          const auto b = __builtin_bit_cast(Four, each_lane<4>([&](int i) { return rows.lane[i].lane[j]; }));
          float* mine = sums + column / 4 + j;
          auto four = each_lane<4>([&](int i) { return mine[i * kGroup]; });
          INGOT_UNROLL
          for (int i = 0; i < (is_half<Element> ? 1 : 4); ++i)
            four = mfma<Element>(four, b.lane[i], a.lane[i]);
          INGOT_UNROLL
          for (int i = 0; i < 4; ++i) mine[i * kGroup] = four.lane[i];
        }
      }
    }
  }
};

template <class Config, class Problem>
INGOT_DEVICE void attention(const Problem& problem) {
  tiled_attention<CdnaAttention<Config>, Config>(problem);
}

}  // namespace ingot
