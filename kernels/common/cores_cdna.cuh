// cores_sm80.cuh, which documents these members, on AMD's matrix cores.
#pragma once

#include "arch/cdna.cuh"
#include "common/lanes.cuh"

namespace ingot {

// Products are taken transposed. A lane then has neighbouring columns of one row, and sums can be an operand
// as they lie.
template <int kRun>
struct WaveLanes : SumLayout<64, kRun> {
  static INGOT_DEVICE u32 first_row() { return thread_index() % 16; }
  static INGOT_DEVICE u32 first_column() { return thread_index() % 64 / 16 * kRun; }
  static INGOT_DEVICE float partner(float value, int mask) { return wave_shuffle_xor(value, mask * 16); }
  static INGOT_DEVICE void sync() { sync_wave(); }
};

template <class Config>
struct CdnaCores {
  using Element = typename Config::Element;
  using Lanes = WaveLanes<4>;
  using Chunk = Vec<u32, 4>;
  using Quarter = Vec<u32, is_half<Element> ? 2 : 1>;  // a lane's operand for one instruction
  static constexpr int step_bytes = 64;

  // One ds_read_b128 serves several instructions: both operands take k in the same other order.
  template <bool kIsLeft>
  struct Operand {
    Vec<Quarter, sizeof(Chunk) / sizeof(Quarter)> quarters;

    template <class Place>
    INGOT_DEVICE void load(Place place) {
      quarters = load_shared<decltype(quarters)>(place(Lanes::first_row(), Lanes::first_column() * 4));
    }
  };

  static INGOT_DEVICE void multiply(float* sums, const Operand<true>& a, const Operand<false>& b) {
    auto four = each_lane<4>([&](int i) { return sums[i]; });
    INGOT_UNROLL
    for (u32 i = 0; i < sizeof(Chunk) / sizeof(Quarter); ++i)
      four = mfma<Element>(four, b.quarters.lane[i], a.quarters.lane[i]);
    INGOT_UNROLL
    for (int i = 0; i < 4; ++i) sums[i] = four.lane[i];
  }

  // Neighbouring tiles go to one die.
  static INGOT_DEVICE u32 tile_of_block(u32 tiles) {
    const u32 within = block_index() % tiles, die = within % die_count();
    return block_index() - within + die * (tiles / die_count()) + smaller(die, tiles % die_count()) +
           within / die_count();
  }

  // Chunks wait in registers while the stage before them is multiplied, so there are two stages.
  template <int kSlots>
  class Copies {
   public:
    static constexpr bool fills_every_slot = true;  // otherwise the compiler waits for loads at once

    INGOT_DEVICE void start(int slot, u32 stage, u32 offset, const void* from, u32 bytes) {
      stage_ = stage, offsets_[slot] = offset;
      chunks_[slot] = load_chunk<Config::ragged>(from, bytes);
    }

    INGOT_DEVICE void commit() {}

    template <int kPending>
    INGOT_DEVICE void wait() {
      static_assert(kPending == 0);
      INGOT_UNROLL
      for (int slot = 0; slot < kSlots; ++slot)
        *reinterpret_cast<Chunk*>(shared_memory() + stage_ + offsets_[slot]) = chunks_[slot];
    }

   private:
    Chunk chunks_[kSlots];
    u32 stage_, offsets_[kSlots];
  };
};

}  // namespace ingot
