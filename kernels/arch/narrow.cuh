// Conversions of the 8-bit types. They round to nearest even, and saturate. Two elements move as a *pair*:
// the low 16 bits of a word, with the first element lowest.
#pragma once

#include "arch/device.cuh"

namespace ingot {

// Where there is no instruction for it.
template <class Narrow>
INGOT_DEVICE u32 encode_narrow(float value) {
  if constexpr (is_same<Narrow, q8>) {
    return value != value ? 0 : static_cast<u8>(static_cast<i32>(rint(fmin(fmax(value, -128.0F), 127.0F))));
  } else {
    const float magnitude = fmin(fabs(value), 448.0F);
    const u32 bits = __builtin_bit_cast(u32, magnitude), sign = __builtin_bit_cast(u32, value) >> 24 & 0x80;
    const u32 rounded = magnitude < 0x1p-6F ? static_cast<u32>(rint(magnitude * 512))
                                            : (bits - (120U << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
    return value != value ? 0x7f : sign | rounded;
  }
}

template <class Narrow>
INGOT_DEVICE u32 pack_narrow(float low, float high) {
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<Narrow, q8>) {
    u32 result;
    asm("{.reg .s32 low, high; cvt.rni.s32.f32 low, %1; cvt.rni.s32.f32 high, %2;"
        "cvt.pack.sat.s8.s32.b32 %0, high, low, 0;}"
        : "=r"(result)
        : "f"(low), "f"(high));
    return result;
  }
#endif
#if __CUDA_ARCH__ >= 890
  if constexpr (is_same<Narrow, f8>) {
    u16 result;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(result) : "f"(low), "f"(high));
    return result;
  }
#endif
  return encode_narrow<Narrow>(high) << 8 | encode_narrow<Narrow>(low);
}

// A pair of f8 as two f16, which hold them exactly.
INGOT_DEVICE u32 f8_as_f16(u32 pair) {
#if __CUDA_ARCH__ >= 890
  u32 result;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(result) : "h"(static_cast<u16>(pair)));
  return result;
#else
  // In the place of an f16, the exponent is 8 too small.
  const auto decode = [](u32 bits) {
    const f16 small{
        static_cast<u16>((bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x80) << 8 | (bits & 0x7f) << 7)};
    return to_float(small) * 256;
  };
  return pack_halves<f16>(decode(pair), decode(pair >> 8));
#endif
}

INGOT_DEVICE float to_float(f8 value) { return to_float(f16{static_cast<u16>(f8_as_f16(value.bits))}); }

// An addition is four times as fast as the conversion of an integer.
INGOT_DEVICE float to_float(q8 value) {
  return float_from_bits(0x4b400000 + static_cast<i8>(value.bits)) - 0x1.8p23F;
}

// Within 2^-11 of its size.
INGOT_DEVICE float fast_tanh(float x) {
#if __CUDA_ARCH__ >= 800
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return tanh(x);
#endif
}

// Where there is no instruction for a function of two halves in each word.
template <class Half, class Function>
INGOT_DEVICE u32 each_half(u32 a, u32 b, Function function) {
  const auto half = [](u32 word, int i) { return to_float(Half{static_cast<u16>(word >> 16 * i)}); };
  return pack_halves<Half>(function(half(a, 0), half(b, 0)), function(half(a, 1), half(b, 1)));
}

// Of two halves in each word.
template <class Half>
INGOT_DEVICE u32 subtract_halves(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 900
  if constexpr (is_same<Half, f16>) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("sub.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
#else
  return each_half<Half>(a, b, [](float x, float y) { return x - y; });
#endif
}

// Likewise. It propagates NaN.
template <class Half>
INGOT_DEVICE u32 greater_halves(u32 a, u32 b) {
#if __CUDA_ARCH__ >= 800
  if constexpr (is_same<Half, f16>) {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
#else
  return each_half<Half>(a, b, [](float x, float y) { return x > y || x != x ? x : y; });
#endif
}

// Bytes 0 and 1 of the word for i = 0, or 2 and 3, each in the low byte of a half.
INGOT_DEVICE u32 spread_bytes(u32 word, int i) {
#if __CUDA_ARCH__ >= 800
  return __byte_perm(word, 0, i == 0 ? 0x4140 : 0x4342);
#else
  return (word >> 16 * i & 0xff) | (word >> 16 * i & 0xff00) << 8;
#endif
}

}  // namespace ingot
