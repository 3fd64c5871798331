// The vocabulary of rendered expressions: conversions, vector accesses, and functions with PyTorch's meaning.
#pragma once

#include "arch/narrow.cuh"

namespace ingot {

INGOT_DEVICE float infinity() { return float_from_bits(0x7f800000U); }
INGOT_DEVICE float not_a_number() { return float_from_bits(0x7fffffffU); }

template <class T>
INGOT_DEVICE constexpr T smaller(T a, T b) {
  return a < b ? a : b;
}

// How many of 0 to count - 1 satisfy a predicate that holds up to some point and not after it.
template <class T, class Predicate>
INGOT_DEVICE T count_leading(T count, Predicate holds) {
  T low = 0;
  while (low < count) {
    const T middle = low + (count - low) / 2;
    if (holds(middle)) {
      low = middle + 1;
    } else {
      count = middle;
    }
  }
  return low;
}

template <class T>
INGOT_DEVICE constexpr T blocks_of(T count, T block) {
  return (count + block - 1) / block;
}

// A stored value as arithmetic sees it.
template <class T>
INGOT_DEVICE auto widen(T value) {
  if constexpr (is_half<T> || is_narrow<T>) {
    return to_float(value);
  } else {
    return value;
  }
}

template <class To, class From>
INGOT_DEVICE To convert(From value) {
  if constexpr (is_half<To>) {
    return to_half<To>(static_cast<float>(value));
  } else if constexpr (is_narrow<To>) {
    return {static_cast<u8>(pack_narrow<To>(static_cast<float>(value), 0))};
  } else if constexpr (is_floating<From> && !is_floating<To> && !is_same<To, bool>) {
    return static_cast<To>(static_cast<i64>(value));  // narrow integers wrap, as in PyTorch
  } else {
    return static_cast<To>(value);
  }
}

// Two neighbours as they are stored, in the low bits of a word.
template <class T>
INGOT_DEVICE u32 pack_pair(float low, float high) {
  if constexpr (is_narrow<T>) {
    return pack_narrow<T>(low, high);
  } else {
    return pack_halves<T>(low, high);
  }
}

template <class T>
INGOT_DEVICE float from_pair(u32 pair, int i) {
  return to_float(T{static_cast<decltype(T::bits)>(pair >> 8 * sizeof(T) * i)});
}

// Vectors move as whole words: left to itself the compiler splits those of narrow lanes.
template <class Vector>
using Words = Vec<u32, (sizeof(Vector) + 3) / 4>;

template <int kLanes, class T>
INGOT_DEVICE Vec<T, kLanes> load(const T* address) {
  using Vector = Vec<T, kLanes>;
  if constexpr (sizeof(T) < 4 && sizeof(Vector) >= 4) {
    return __builtin_bit_cast(Vector, load_global(reinterpret_cast<const Words<Vector>*>(address)));
  } else {
    return load_global(reinterpret_cast<const Vector*>(address));
  }
}

// Rounds them to halves or 8 bits, which must fill whole words.
template <class T, class From, int kLanes>
INGOT_DEVICE Words<Vec<T, kLanes>> pack_words(const Vec<From, kLanes>& values) {
  Words<Vec<T, kLanes>> words;
  INGOT_UNROLL
  for (int i = 0; i < kLanes; i += 4 / sizeof(T)) {
    u32& word = words.lane[i * sizeof(T) / 4];
    word = pack_pair<T>(values.lane[i], values.lane[i + 1]);
    if constexpr (is_narrow<T>) word |= pack_pair<T>(values.lane[i + 2], values.lane[i + 3]) << 16;
  }
  return words;
}

template <class T, class From, int kLanes>
INGOT_DEVICE void store(T* address, const Vec<From, kLanes>& values) {
  using Vector = Vec<T, kLanes>;
  if constexpr ((is_half<T> || is_narrow<T>)&&sizeof(Vector) >= 4) {
    store_global(reinterpret_cast<Words<Vector>*>(address), pack_words<T>(values));
  } else {
    Vector result;
    INGOT_UNROLL
    for (int i = 0; i < kLanes; ++i) result.lane[i] = convert<T>(values.lane[i]);
    store_global(reinterpret_cast<Vector*>(address), result);
  }
}

template <int kLanes, class T>
INGOT_DEVICE Vec<T, kLanes> splat(T value) {
  Vec<T, kLanes> result;
  INGOT_UNROLL
  for (int i = 0; i < kLanes; ++i) result.lane[i] = value;
  return result;
}

template <int kLanes, class Function>
INGOT_DEVICE auto each_lane(Function function) {
  Vec<decltype(function(0)), kLanes> result;
  INGOT_UNROLL
  for (int i = 0; i < kLanes; ++i) result.lane[i] = function(i);
  return result;
}

template <class T, int kLanes>
INGOT_DEVICE auto widen_lanes(const Vec<T, kLanes>& values) {
  return each_lane<kLanes>([&](int i) { return widen(values.lane[i]); });
}

template <class T, int kLanes>
INGOT_DEVICE Vec<T, kLanes> swap_pairs(const Vec<T, kLanes>& values) {
  return each_lane<kLanes>([&](int i) { return values.lane[i ^ 1]; });
}

template <int kWhich, class T, int kLanes>
INGOT_DEVICE Vec<T, kLanes> one_of_pairs(const Vec<T, kLanes>& values) {
  return each_lane<kLanes>([&](int i) { return values.lane[i / 2 * 2 + kWhich]; });
}

template <class Number, class T, int kLanes>
INGOT_DEVICE void add_scaled(Vec<Number, kLanes>& sum, const Vec<T, kLanes>& values, Number scale) {
  INGOT_UNROLL
  for (int i = 0; i < kLanes; ++i) sum.lane[i] += widen(values.lane[i]) * scale;
}

template <class T>
INGOT_DEVICE T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
INGOT_DEVICE T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

template <class T>
INGOT_DEVICE T absolute(T x) {
  if constexpr (is_floating<T>) {
    return fabs(x);
  } else {
    return x < 0 ? static_cast<T>(-static_cast<u64>(x)) : x;
  }
}

template <class T>
INGOT_DEVICE T sigmoid(T x) {
  return 1 / (1 + exp(-x));
}

template <class T>
INGOT_DEVICE T gelu(T x) {
  return x * static_cast<T>(0.5) * erfc(x * static_cast<T>(-0.70710678118654752440));
}

// The `quick_` functions serve results of 16 bits. Their error is under a sixth of one rounding to f16.

INGOT_DEVICE float quick_exp(float x) { return fast_exp2(x * 1.44269504F); }
INGOT_DEVICE float quick_sigmoid(float x) { return fast_reciprocal(1 + quick_exp(-x)); }

INGOT_DEVICE float quick_tanh(float x) {
  const float square = x * x;  // near zero the second form cancels
  return square < 0.01F ? x - x * square * (1.0F / 3) : 1 - 2 * fast_reciprocal(1 + quick_exp(2 * x));
}

// max(x, 0) - |x| P(-|x|), with a minimax polynomial for the logarithm of the normal distribution's tail P.
INGOT_DEVICE float quick_gelu(float x) {
  const float t = fmin(fabs(x), 6.0F);
  float tail = 2.54908537e-05F;
  tail = tail * t - 6.56245276e-04F;
  tail = tail * t + 7.50015303e-03F;
  tail = tail * t - 5.21258116e-02F;
  tail = tail * t - 4.59978580e-01F;
  tail = tail * t - 1.15080619F;
  tail = tail * t - 1.00001585F;
  return maximum(x, 0.0F) - t * fast_exp2(tail);
}

// The `coarse_` functions serve results of 8 bits. Their error is under 0.001 times the argument, or 0.0003
// for the sigmoid.

INGOT_DEVICE float coarse_sigmoid(float x) { return 0.5F * fast_tanh(0.5F * x) + 0.5F; }

INGOT_DEVICE float coarse_gelu(float x) {
  const float half = 0.5F * x;
  return half * fast_tanh(x * (0.80015708F + 0.03470089F * (x * x))) + half;
}

template <class T>
INGOT_DEVICE T divide(T a, T b) {
  if constexpr (!is_floating<T>) {
    if (b == 0) return 0;
    if (static_cast<i64>(b) == -1)
      return static_cast<T>(-static_cast<u64>(a));  // the least integer overflows
  }
  return a / b;
}

template <class T>
INGOT_DEVICE T truncated_remainder(T a, T b) {
  if constexpr (is_floating<T>) {
    return fmod(a, b);
  } else {
    return b == 0 || static_cast<i64>(b) == -1 ? 0 : a % b;
  }
}

template <class T>
INGOT_DEVICE T floored_remainder(T a, T b) {
  const T rest = truncated_remainder(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T>
INGOT_DEVICE T floor_divide(T a, T b) {
  const T rest = truncated_remainder(a, b);
  const T borrow = rest != 0 && (rest < 0) != (b < 0) ? 1 : 0;
  if constexpr (is_floating<T>) {
    return b == 0 ? a / b : rint((a - rest) / b) - borrow;  // floor(a / b) errs where the quotient rounds up
  } else {
    return divide(a, b) - borrow;
  }
}

template <class T>
INGOT_DEVICE T power(T base, T exponent) {
  if constexpr (is_floating<T>) {
    // The GPU's pow may fall just short of a whole result, which a cast to an integer would then lose.
    const T result = pow(base, exponent);
    return exponent >= 0 && base == rint(base) && exponent == rint(exponent) ? rint(result) : result;
  } else {
    if (exponent < 0 && absolute(base) != 1) return 0;
    u64 result = 1, factor = static_cast<u64>(base);
    for (u64 rest = static_cast<u64>(exponent); rest != 0; rest /= 2, factor *= factor) {
      if (rest % 2 != 0) result *= factor;
    }
    return static_cast<T>(result);
  }
}

}  // namespace ingot
