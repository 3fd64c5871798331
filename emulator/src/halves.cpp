#include <bit>
#include <cmath>
#include <cstdint>

#include "../include/machine.h"

namespace ingot::emulator {
namespace {

// Drops the low bits, rounding to nearest even. A carry moves into the exponent, as it should.
uint32_t round_off(uint32_t bits, int dropped) {
  return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

}  // namespace

unsigned short to_bf16(float value) {
  return std::isnan(value) ? 0x7FFF : round_off(std::bit_cast<uint32_t>(value), 16);
}

unsigned short to_f16(float value) {
  if (std::isnan(value)) return 0x7FFF;
  const uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::abs(value);
  if (magnitude >= 65520) return sign | 0x7C00;
  if (magnitude < 0x1p-14F) return sign | std::lrint(magnitude * 0x1p24F);
  return sign | round_off(std::bit_cast<uint32_t>(magnitude) - (112U << 23), 13);
}

}  // namespace ingot::emulator
