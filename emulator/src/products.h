// What mma and wgmma share: 32 bytes along k as numbers, and the addition to a sum.
#pragma once

#include <array>
#include <bit>
#include <cstring>

#include "base/half.h"
#include "memory.h"

namespace ingot::emulator {

constexpr size_t kDepthBytes = 32;
using RowBytes = std::array<uint8_t, kDepthBytes>;
using RowValues = std::array<float, kDepthBytes>;

inline size_t depth_of(Operands operands) {
  if (operands == Operands::F8 || operands == Operands::Q8) return kDepthBytes;
  return kDepthBytes / (operands == Operands::TF32 ? 4 : 2);
}

inline RowValues values_of(const RowBytes& bytes, Operands operands) {
  const auto halves = std::bit_cast<std::array<uint16_t, kDepthBytes / 2>>(bytes);
  RowValues values{};
  for (size_t k = 0; k < depth_of(operands); ++k) {
    switch (operands) {
      case Operands::F16: values[k] = from_f16(halves[k]); break;
      case Operands::BF16: values[k] = from_bf16(halves[k]); break;
      case Operands::F8: values[k] = float{std::bit_cast<Float8>(bytes[k])}; break;
      case Operands::Q8: values[k] = float{std::bit_cast<Fixed8>(bytes[k])}; break;
      default:
        values[k] = std::bit_cast<float>(uint32_t{halves[2 * k + 1]} << 16 | (halves[2 * k] & 0xe000U));
    }
  }
  return values;
}

// A float holds one instruction's sum of Q8 products exactly.
inline void add_to_sum(void* sums, size_t index, float dot, Operands operands, bool accumulate = true) {
  const auto add = [&]<class Sum>(Sum term) {
    Sum sum = 0;
    void* place = static_cast<char*>(sums) + index * sizeof(Sum);
    std::memcpy(&sum, place, sizeof(Sum));
    sum = accumulate ? sum + term : term;
    std::memcpy(place, &sum, sizeof(Sum));
  };
  operands == Operands::Q8 ? add(static_cast<uint32_t>(static_cast<int32_t>(dot))) : add(dot);
}

}  // namespace ingot::emulator
