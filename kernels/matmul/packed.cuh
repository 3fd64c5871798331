// Multiplies weights of 8 or 4 bits, which it unpacks in registers. The primitive Dequantize has their
// layout.
#pragma once

#include "arch/sm80.cuh"
#include "common/lanes.cuh"
#include "matmul/streamed_layout.h"

namespace ingot {

// The i-th pair of neighbours in a word, as two halves, without their scale. `origin` is from
// `nibble_origin`.
template <class Half, class Element>
INGOT_DEVICE u32 unpack_pair(u32 word, int i, u32 origin) {
  if constexpr (is_same<Element, i32>) {
    // In the low bits of a significand, a nibble counts in ones.
    return subtract_halves<Half>(
        (word >> 4 * i & 0x000f000fU) | (is_same<Half, f16> ? 0x64006400U : 0x43004300U), origin);
  } else if constexpr (is_same<Element, f8>) {
    const u32 pair = f8_as_f16(word >> 16 * i);
    return is_same<Half, f16> ? pair : pack_halves<Half>(from_pair<f16>(pair, 0), from_pair<f16>(pair, 1));
  } else if constexpr (is_same<Half, f16>) {
    return subtract_halves<f16>(spread_bytes(word, i) ^ 0x64806480U, 0x64806480U);
  } else {
    // Seven bits fit the significand. The sign, which is worth -128, doubles the 128 that is subtracted.
    const u32 bytes = spread_bytes(word, i);
    return subtract_halves<bf16>((bytes & 0x007f007fU) | 0x43004300U, (bytes & 0x00800080U) | 0x43004300U);
  }
}

template <class Half>
INGOT_DEVICE u32 nibble_origin(float zero_point) {
  const float origin = (is_same<Half, f16> ? 1024 : 128) + zero_point;
  return pack_halves<Half>(origin, origin);
}

// A warp's 128 bytes of k in streamed.cuh. Of each 16 bytes, a *piece*, a lane has four in a row. The order
// of a sum is free, so it takes the inputs of just those weights, and nothing is shuffled.
template <class Config>
class PackedLine {
  using Half = typename Config::Half;
  static constexpr StreamedLayout kLayout = Config::layout;
  static constexpr u32 kPiece = kLayout.line / 8, kPairs = kPiece / 8, kRowBlocks = (kLayout.rows + 7) / 8;
  static constexpr u32 kRun = Config::group == Config::k || Config::group >= kLayout.line
                                  ? 8
                                  : Config::group / kPiece;  // pieces of one scale

 public:
  INGOT_DEVICE PackedLine(u32 first, bool has_work) : first_(first) {
    INGOT_UNROLL
    for (u32 i = 0; i < kRowBlocks * 8 && has_work; ++i) {
      const u32 row = smaller<u32>(i / 8 * 8 + lane_ / 4, kLayout.rows - 1);
      const u32 column = first % kLayout.span + i % 8 * kPiece + lane_ % 4 * 2 * kPairs;
      if (exists(i % 8))
        inputs_[i / 8][i % 8] =
            load_shared<Vec<u32, kPairs>>(kLayout.inputs + row * kLayout.pitch + column * 2);
    }
  }

  INGOT_DEVICE void multiply(float (&sums)[kRowBlocks][2][4], const u32 (&weights)[4][4], u32 scales,
                             u32 gate_scales) const {
    INGOT_UNROLL
    for (u32 start = 0; start < 8; start += kRun) {
      if (!exists(start)) break;
      const Scale upper = scale_at(scales, lane_ / 4, start),
                  lower = kLayout.gated ? scale_at(gate_scales, lane_ / 4, start)
                                        : scale_at(scales, lane_ / 4 + 8, start);
      float parts[kRowBlocks][2][4] = {};  // in two chains
      INGOT_UNROLL
      for (u32 i = start * kPairs; i < (start + kRun) * kPairs; i += 2) {
        const u32 piece = i / kPairs, pair = i % kPairs, *words = weights[piece / 2] + piece % 2 * 2;
        if (!exists(piece)) break;
        const auto unpack = [](u32 word, u32 place, Scale of) {
          return unpack_pair<Half, typename Config::Packed>(word, place, of.origin);
        };
        const u32 left[4] = {unpack(words[0], pair, upper), unpack(words[1], pair, lower),
                             unpack(words[0], pair + 1, upper), unpack(words[1], pair + 1, lower)};
        INGOT_UNROLL
        for (u32 block = 0; block < kRowBlocks; ++block)
          mma<Half>(parts[block][i / 2 % 2], left, inputs_[block][piece].lane[pair],
                    inputs_[block][piece].lane[pair + 1]);
      }
      INGOT_UNROLL
      for (u32 i = 0; i < kRowBlocks * 4; ++i)
        sums[i / 4][0][i % 4] +=
            (parts[i / 4][0][i % 4] + parts[i / 4][1][i % 4]) * (i % 4 < 2 ? upper : lower).factor;
    }
  }

 private:
  struct Scale {
    float factor;
    u32 origin;
  };

  INGOT_DEVICE bool exists(u32 piece) const {
    return Config::k % kLayout.line == 0 || first_ + piece * kPiece < Config::k;
  }

  INGOT_DEVICE Scale scale_at(u32 box, u32 column, u32 piece) const {
    const u32 group =
        Config::group == Config::k ? 0 : (first_ % kLayout.chunk + piece * kPiece) / Config::group;
    const u32 word =
        load_shared<u32>(box + (smaller<u32>(column, kLayout.width - 1) * kLayout.scales + group) * 4);
    if constexpr (kLayout.bits == 8) {
      return {float_from_bits(word), 0};
    } else {
      return {from_pair<typename Config::Scale>(word, 0),
              nibble_origin<Half>(from_pair<typename Config::Scale>(word, 1))};
    }
  }

  const u32 first_, lane_ = thread_index() % 32;
  Vec<u32, kPairs> inputs_[kRowBlocks][8];
};

}  // namespace ingot
