// Tiles of halves in shared memory, as TMA and wgmma lay them out, and the ring that they pass through.
#pragma once

#include "arch/sm90.cuh"
#include "common/scalar.cuh"

namespace ingot {

// Operands lie in panels 64 halves wide: each row is one span of the 128-byte swizzle.
constexpr int kPanelWidth = 64, kRowBytes = 128;

// `leading` is the distance in bytes between panels, which matters only to a transposed operand.
INGOT_DEVICE u64 describe(u32 panel, u32 leading = 16) {
  constexpr u64 kEightRows = 8 * kRowBytes / 16, kSwizzle128 = 1;
  return (panel & 0x3ffff) / 16 | u64{leading / 16} << 16 | kEightRows << 32 | kSwizzle128 << 62;
}

// For chunks of 8 halves that lie as [k / 8, row]. It moves by one for each chunk.
template <int kRows>
INGOT_DEVICE u64 describe_unswizzled(u32 first) {
  return (first & 0x3ffff) / 16 | u64{kRows} << 16 | u64{8} << 32;
}

// What to add to a descriptor to move it by 16 columns, or by 16 rows.
constexpr int kNextColumns = 32 / 16, kNextRows = 16 * kRowBytes / 16;

// Such a sum never carries out of the low word.
INGOT_DEVICE u64 moved(u64 descriptor, u32 by) {
  return descriptor >> 32 << 32 | (static_cast<u32>(descriptor) + by);
}

// Where a byte of a strip with rows of kWidth halves really lies.
template <int kWidth>
INGOT_DEVICE u32 swizzled(u32 offset) {
  return offset ^ (offset / 128 % (kWidth / 8) * 16);
}

// The address that a lane gives load_matrices or store_matrices for the 16 x 16 block that starts at `column`
// of a 16-row strip. The four registers then match eight consecutive accumulators.
template <int kWidth>
INGOT_DEVICE u32 block_address(u32 strip, u32 lane, int column) {
  return strip + swizzled<kWidth>(lane % 16 * kWidth * 2 + (column + lane / 16 * 8) * 2);
}

// The same block of a strip of T, as the four pairs of a thread. Bytes have no instruction for it.
template <class T, int kWidth>
class StripBlock {
 public:
  INGOT_DEVICE StripBlock(u32 strip, u32 lane, int column) : strip_(strip), lane_(lane), column_(column) {}

  INGOT_DEVICE void load(u32 (&pairs)[4]) const {
    if constexpr (is_narrow<T>) {
      INGOT_UNROLL
      for (int i = 0; i < 4; ++i) pairs[i] = bytes(i);
    } else {
      load_matrices(pairs, block_address<kWidth>(strip_, lane_, column_));
    }
  }

  INGOT_DEVICE void store(const u32 (&pairs)[4]) const {
    if constexpr (is_narrow<T>) {
      INGOT_UNROLL
      for (int i = 0; i < 4; ++i) bytes(i) = static_cast<u16>(pairs[i]);
    } else {
      store_matrices(block_address<kWidth>(strip_, lane_, column_), pairs);
    }
  }

 private:
  INGOT_DEVICE u16& bytes(int pair) const {
    const u32 own =
        swizzled<kWidth / 2>(lane_ / 4 * kWidth + column_ + lane_ % 4 * 2 + pair % 2 * 8 * kWidth);
    return *reinterpret_cast<u16*>(shared_memory() + (strip_ - shared_address(shared_memory())) + own +
                                   pair / 2 * 8);
  }

  u32 strip_, lane_;
  int column_;
};

// Hands a warp's strip to `store(row, column, chunk)`, in chunks of 8 halves.
template <int kWidth, class Store>
INGOT_DEVICE void store_strip_directly(u32 strip, u32 lane, Store store) {
  constexpr int kAcross = kWidth / 8;
  const char* rows = shared_memory() + (strip - shared_address(shared_memory()));
  Vec<u32, 4> chunks[kAcross / 2];
  INGOT_UNROLL
  for (int i = 0; i < kAcross / 2; ++i)
    chunks[i] = *reinterpret_cast<const Vec<u32, 4>*>(rows + swizzled<kWidth>((i * 32 + lane) * 16));
  INGOT_UNROLL
  for (int i = 0; i < kAcross / 2; ++i) store((i * 32 + lane) / kAcross, lane % kAcross * 8, chunks[i]);
}

// A barrier whose number is not a constant claims all sixteen, and so limits the resident blocks.
template <int kGroups>
INGOT_DEVICE void sync_group(u32 warp) {
  sync_threads(kGroups == 1 ? 1 : 1 + warp / 4, 128);
}

// A place in a ring of stages, each guarded by a full and an empty barrier.
template <int kStages>
struct RingPosition {
  u32 stage = 0, parity = 0;

  INGOT_DEVICE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }

  INGOT_DEVICE void skip(u32 steps) {
    parity ^= (stage + steps) / kStages % 2;
    stage = (stage + steps) % kStages;
  }
};

}  // namespace ingot
