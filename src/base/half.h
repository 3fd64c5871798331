// The floats of 16 and 8 bits as storage. Conversions round to nearest, ties to even.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace ingot {

class Float16 {
 public:
  explicit Float16(float value) {
    const float magnitude = std::fabs(value);
    const auto bits = std::bit_cast<uint32_t>(magnitude);
    uint32_t rounded = 0;
    if (!(magnitude < 0x1p16F)) {
      rounded = std::isnan(value) ? kInfinity | 0x200 : kInfinity;
    } else if (magnitude < 0x1p-14F) {
      // Floats near 0.5 are spaced as the subnormals are, so the addition does the rounding.
      rounded = std::bit_cast<uint32_t>(magnitude + 0.5F) - std::bit_cast<uint32_t>(0.5F);
    } else {
      rounded = (bits - kBiasDifference + 0xFFF + (bits >> 13 & 1)) >> 13;
    }
    bits_ = static_cast<uint16_t>(rounded | (std::signbit(value) ? kSign : 0));
  }

  explicit operator float() const {
    const uint32_t rest = bits_ & (kSign - 1);
    const uint32_t normal = (rest << 13) + (rest >= kInfinity ? 2 * kBiasDifference : kBiasDifference);
    const auto subnormal = std::bit_cast<uint32_t>(static_cast<float>(static_cast<int>(rest)) * 0x1p-24F);
    return std::bit_cast<float>((rest < 0x400 ? subnormal : normal) | (bits_ & kSign) << 16);
  }

 private:
  static constexpr uint32_t kSign = 0x8000, kInfinity = 0x7C00, kBiasDifference = (127 - 15) << 23;
  uint16_t bits_;
};

class BFloat16 {
 public:
  explicit BFloat16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    bits_ = static_cast<uint16_t>(std::isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
  }

  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits_} << 16); }

 private:
  uint16_t bits_;
};

// E4M3, which has no infinity.
class Float8 {
 public:
  explicit Float8(float value) {
    const float magnitude = std::fmin(std::fabs(value), 448.0F);
    const auto bits = std::bit_cast<uint32_t>(magnitude);
    const uint32_t rounded =
        magnitude < 0x1p-6F ? std::bit_cast<uint32_t>(magnitude + 0x1p14F) - std::bit_cast<uint32_t>(0x1p14F)
                            : (bits - kBiasDifference + 0x7FFFF + (bits >> 20 & 1)) >> 20;
    bits_ = static_cast<uint8_t>(std::isnan(value) ? kNan : rounded | (std::signbit(value) ? kSign : 0));
  }

  explicit operator float() const {
    const uint32_t rest = bits_ & kNan;
    const float magnitude = rest == kNan ? NAN
                            : rest < 8   ? static_cast<float>(static_cast<int>(rest)) * 0x1p-9F
                                         : std::bit_cast<float>((rest << 20) + kBiasDifference);
    return (bits_ & kSign) != 0 ? -magnitude : magnitude;
  }

 private:
  static constexpr uint32_t kSign = 0x80, kNan = 0x7F, kBiasDifference = (127 - 7) << 23;
  uint8_t bits_;
};

class Fixed8 {
 public:
  explicit Fixed8(float value)
      : whole_(static_cast<int8_t>(std::isnan(value) ? 0
                                                     : std::clamp(value, -128.0F, 127.0F) + kUnit - kUnit)) {}

  explicit operator float() const { return whole_; }

 private:
  static constexpr float kUnit = 0x1.8p23F;  // floats near it are whole, so the addition does the rounding
  int8_t whole_;
};

}  // namespace ingot
