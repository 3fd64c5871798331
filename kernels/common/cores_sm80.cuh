// What the tiled kernels need of cp.async and mma.
#pragma once

#include "arch/sm80.cuh"
#include "common/lanes.cuh"

namespace ingot {

enum class Arithmetic {
  Tensor,  // mma on halves, tf32 or q8
  Tf32x3,  // three of them, on numbers split into two tf32 parts
  Ieee,    // fp32 multiply-add, without tensor cores
};

// An operand of a 16 x 16 product in registers: 16 rows of 32 bytes each, whatever their type.
// Under tf32x3, `rest` holds what rounding to tf32 took from each number.
template <class Config, bool kIsLeft, Arithmetic = Config::arithmetic>
struct Fragment {
  u32 main[4], rest[4];

  // `place(row, byte)` is an offset in shared memory.
  template <class Place>
  INGOT_DEVICE void load(Place place) {
    const u32 lane = thread_index() % 32;
    load_matrices(main, shared_address(shared_memory()) + place(lane % 16, lane / 16 * 16));
    if constexpr (is_same<typename Config::Element, float>) {
      INGOT_UNROLL
      for (int i = 0; i < 4; ++i) set(i, float_from_bits(main[i]));
    }
  }

  INGOT_DEVICE void set(int i, float value) {
    main[i] = to_tf32(value);
    if constexpr (Config::arithmetic == Arithmetic::Tf32x3)
      rest[i] = to_tf32(value - float_from_bits(main[i]));
  }
};

// Each thread holds the whole of the rows that its own sums need.
template <class Config, bool kIsLeft>
struct Fragment<Config, kIsLeft, Arithmetic::Ieee> {
  Vec<float, 4> rows[kIsLeft ? 2 : 4][2];

  template <class Place>
  INGOT_DEVICE void load(Place place) {
    const u32 lane = thread_index() % 32;
    INGOT_UNROLL
    for (u32 i = 0; i < (kIsLeft ? 2 : 4); ++i) {
      const u32 row = kIsLeft ? lane / 4 + i * 8 : lane % 4 * 2 + i % 2 + i / 2 * 8;
      rows[i][0] = load_shared<Vec<float, 4>>(place(row, 0));
      rows[i][1] = load_shared<Vec<float, 4>>(place(row, 16));
    }
  }
};

// sums[16, 16] += a b'. The sums lie as WarpLanes says.
template <class Config>
INGOT_DEVICE void multiply_fragments(float* sums, const Fragment<Config, true>& a,
                                     const Fragment<Config, false>& b) {
  using Element = typename Config::Element;
  if constexpr (Config::arithmetic == Arithmetic::Ieee) {
    INGOT_UNROLL
    for (int k = 0; k < 8; ++k) {
      INGOT_UNROLL
      for (int i = 0; i < 8; ++i)
        sums[i] += a.rows[i / 2 % 2][k / 4].lane[k % 4] * b.rows[i / 4 * 2 + i % 2][k / 4].lane[k % 4];
    }
  } else {
    INGOT_UNROLL
    for (int half = 0; half < 2; ++half) {
      if constexpr (Config::arithmetic == Arithmetic::Tf32x3) {
        // Tensor cores truncate as they add, so the running sum is kept out of them.
        float part[4] = {};
        mma<Element>(part, a.rest, b.main[half], b.main[half + 2]);
        mma<Element>(part, a.main, b.rest[half], b.rest[half + 2]);
        // An infinity has no rest, and must not meet that of the other operand, which may have either sign.
        INGOT_UNROLL
        for (float& sum : part) sum = fabs(sum) < infinity() ? sum : 0;
        mma<Element>(part, a.main, b.main[half], b.main[half + 2]);
        INGOT_UNROLL
        for (int i = 0; i < 4; ++i) sums[half * 4 + i] += part[i];
      } else {
        mma<Element>(sums + half * 4, a.main, b.main[half], b.main[half + 2]);
      }
    }
  }
}

template <class Config>
struct AmpereCores {
  using Lanes = WarpLanes;
  static constexpr int step_bytes = 32;  // of an operand's rows
  template <bool kIsLeft>
  using Operand = Fragment<Config, kIsLeft>;

  static INGOT_DEVICE void multiply(float* sums, const Operand<true>& a, const Operand<false>& b) {
    multiply_fragments(sums, a, b);
  }

  // It may permute each run of so many blocks.
  static INGOT_DEVICE u32 tile_of_block(u32 /*tiles*/) { return block_index(); }

  // A thread's copies into shared memory. For each stage it starts the same slots, and commits them.
  template <int kSlots>
  struct Copies {
    static constexpr bool fills_every_slot = false;  // whether a thread with no chunk must repeat another's

    // As copy_async, to `stage + offset` in shared memory.
    INGOT_DEVICE void start(int /*slot*/, u32 stage, u32 offset, const void* from, u32 bytes) {
      copy_async(shared_address(shared_memory()) + stage + offset, from, bytes);
    }
    INGOT_DEVICE void commit() { commit_copies(); }
    template <int kPending>
    INGOT_DEVICE void wait() {
      wait_for_copies<kPending>();
    }
  };
};

}  // namespace ingot
