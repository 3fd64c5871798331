// C's mathematics for AMD's GPUs, whose compiler has little of it without ROCm's device library. All is
// worked out in double, which they do at half the rate of float or better. It is plain C++, so that tests can
// hold it against the host's library.
#pragma once

#ifndef INGOT_DEVICE
#define INGOT_DEVICE inline
#define INGOT_UNROLL
#endif

#include "arch/types.cuh"

namespace ingot::math {

constexpr double kInfinity = __builtin_inf(), kNaN = __builtin_nan("");
constexpr double kHalfPi = 0x1.921fb54442d18p+0, kHalfPiRest = 0x1.1a62633145c07p-54;
constexpr double kLn2 = 0x1.62e42fefa39efp-1, kLn2Rest = 0x1.abc9e3b39803fp-56;

// Those that are an instruction or a few.
#define INGOT_UNARY(name)                                            \
  INGOT_DEVICE double name(double x) { return __builtin_##name(x); } \
  INGOT_DEVICE float name(float x) { return __builtin_##name##f(x); }
#define INGOT_BINARY(name)                                                        \
  INGOT_DEVICE double name(double x, double y) { return __builtin_##name(x, y); } \
  INGOT_DEVICE float name(float x, float y) { return __builtin_##name##f(x, y); }
// clang-format off
INGOT_UNARY(fabs) INGOT_UNARY(floor) INGOT_UNARY(ceil) INGOT_UNARY(rint) INGOT_UNARY(nearbyint) INGOT_UNARY(round)
INGOT_UNARY(trunc) INGOT_UNARY(sqrt) INGOT_BINARY(fmax) INGOT_BINARY(fmin) INGOT_BINARY(copysign)
#undef INGOT_UNARY
#undef INGOT_BINARY

INGOT_DEVICE double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
// clang-format on

// A number with twice the digits.
struct Pair {
  double high, low;
};

// The sum of coefficient(i) x^i, for i below kTerms.
template <int kTerms, class Coefficient>
INGOT_DEVICE double series(double x, Coefficient coefficient) {
  double sum = coefficient(kTerms - 1);
  INGOT_UNROLL
  for (int i = kTerms - 2; i >= 0; --i) sum = fma(sum, x, coefficient(i));
  return sum;
}

struct InverseFactorials {
  double of[20] = {1};
  constexpr InverseFactorials() {
    double factorial = 1;
    for (int i = 1; i < 20; ++i) of[i] = 1 / (factorial *= i);
  }
};

INGOT_DEVICE double inverse_factorial(int n) {
  constexpr InverseFactorials kInverse;
  return kInverse.of[n];
}

// For |x| up to 0.35.
INGOT_DEVICE double small_expm1(double x) {
  return fma(x * x, series<12>(x, [](int i) { return inverse_factorial(i + 2); }), x);
}

INGOT_DEVICE double exp_of(Pair x) {
  if (!(fabs(x.high) < 750)) return x.high < 0 ? 0 : x.high * kInfinity;
  const double k = rint(x.high * (1 / kLn2));
  const double rest = fma(-k, kLn2, x.high) + fma(-k, kLn2Rest, x.low);
  return __builtin_ldexp(1 + small_expm1(rest), static_cast<int>(k));
}

INGOT_DEVICE Pair exact_product(double a, double b) {
  // Through fma, since the compiler may fuse a plain product into a later sum.
  const double high = fma(a, b, 0);
  return {high, fma(a, b, -high)};
}

// `a` is the larger, or zero.
INGOT_DEVICE Pair exact_sum(double a, double b) { return {a + b, a - (a + b) + b}; }

// For a finite, positive x: x is 2^e m with m near 1, and log m is 2 atanh((m - 1) / (m + 1)).
INGOT_DEVICE Pair log_of(double x) {
  int exponent = 0;
  double m = __builtin_frexp(x, &exponent);
  if (m < 0.7071) m *= 2, --exponent;
  const Pair below = exact_sum(2, m - 1);
  const double s = (m - 1) / below.high, square = s * s;
  const double rest = (fma(-s, below.high, m - 1) - s * below.low) / below.high;
  const double tail = s * square * series<11>(square, [](int i) { return 1.0 / (2 * i + 3); });
  const Pair whole = exact_product(exponent, kLn2), sum = exact_sum(whole.high, 2 * s);
  return exact_sum(sum.high, sum.low + whole.low + exponent * kLn2Rest + 2 * (rest + tail));
}

INGOT_DEVICE double exp(double x) { return exp_of({x, 0}); }
INGOT_DEVICE double expm1(double x) { return fabs(x) < 0.35 ? copysign(small_expm1(x), x) : exp(x) - 1; }

INGOT_DEVICE double log(double x) {
  if (x > 0 && x < kInfinity) return log_of(x).high;
  return x == 0 ? -kInfinity : x > 0 ? x : kNaN;
}

INGOT_DEVICE double log2(double x) { return log(x) / kLn2; }

INGOT_DEVICE double log1p(double x) {
  const double sum = 1 + x;
  return sum == 1 || x == kInfinity ? x : log(sum) * (x / (sum - 1));
}

INGOT_DEVICE double pow(double x, double y) {
  if (y == 0 || x == 1) return 1;
  if (x != x || y != y) return kNaN;
  const double size = fabs(x);
  const bool is_whole = rint(y) == y, is_odd = is_whole && rint(y / 2) != y / 2;
  double result = size == 1 ? 1 : (size > 1) == (y > 0) ? kInfinity : 0;
  if (size > 0 && size < kInfinity && fabs(y) < kInfinity) {
    if (x < 0 && !is_whole) return kNaN;
    const Pair logarithm = log_of(size), product = exact_product(logarithm.high, y);
    result = exp_of({product.high, fma(logarithm.low, y, product.low)});
  }
  return is_odd ? copysign(result, x) : result;
}

INGOT_DEVICE double exp2(double x) { return pow(2.0, x); }

// Each step takes up to 50 bits of the quotient, and is exact.
INGOT_DEVICE double fmod(double x, double y) {
  double rest = fabs(x);
  const double size = fabs(y);
  if (!(rest < kInfinity && size > 0)) return kNaN;
  while (rest >= size) {
    int high = 0, low = 0;
    __builtin_frexp(rest, &high), __builtin_frexp(size, &low);
    const double unit = __builtin_ldexp(size, high - low > 50 ? high - low - 50 : 0);
    rest = fma(-trunc(rest / unit), unit, rest);
    if (rest < 0) rest += unit;
  }
  return copysign(rest, x);
}

// x less the nearest multiple of a right angle.
struct Angle {
  double rest;
  u32 quadrant;
};

// For a finite x from 1 on. Of the bits of 2 / pi, only 192 matter to its product with x, modulo 4.
INGOT_DEVICE Angle reduce_large(double x) {
  static constexpr u64 kBits[] = {0,
                                  0xa2f9836e4e441529,
                                  0xfc2757d1f534ddc0,
                                  0xdb6295993c439041,
                                  0xfe5163abdebbc561,
                                  0xb7246e3a424dd2e0,
                                  0x06492eea09d1921c,
                                  0xfe1deb1cb129a73e,
                                  0xe88235f52ebb4484,
                                  0xe99c7026b45f7e41,
                                  0x3991d639835339f4,
                                  0x9c845f8bbdf9283b,
                                  0x1ff897ffde05980f,
                                  0xef2f118b5a0a6d1f,
                                  0x6d367ecf27cb09b7,
                                  0x4f463f669e5fea2d,
                                  0x7527bac7ebe5f17b,
                                  0x3d0739f78a5292ea,
                                  0x6bfb5fb11f8d5d08,
                                  0x56033046fc7b6bab};
  const u64 bits = __builtin_bit_cast(u64, x), digits = (bits & ((1ULL << 52) - 1)) | 1ULL << 52;
  const int first = static_cast<int>(bits >> 52) - 1075 + 62;
  const auto word = [&](int i) {
    return kBits[first / 64 + i] << first % 64 | kBits[first / 64 + i + 1] >> 1 >> (63 - first % 64);
  };
  using Wide = unsigned __int128;
  const Wide product =
      (Wide{digits * word(0)} << 64) + Wide{digits} * word(1) + (Wide{digits} * word(2) >> 64);
  const auto high = static_cast<i64>(product >> 62);
  const auto low = static_cast<u64>(product << 2);
  return {fma(static_cast<double>(low), 0x1p-64, static_cast<double>(high)) * (kHalfPi * 0x1p-64),
          static_cast<u32>(product >> 126) + (high < 0 ? 1 : 0)};
}

INGOT_DEVICE Angle reduce_angle(double size) {
  if (size > 0x1p30) return size < kInfinity ? reduce_large(size) : Angle{kNaN, 0};
  const double k = rint(size * (1 / kHalfPi));
  return {fma(k, 0x1.f1976b7ed8fbcp-110, fma(-k, kHalfPiRest, fma(-k, kHalfPi, size))),
          k == k ? static_cast<u32>(k) : 0};
}

INGOT_DEVICE double sine_of(Angle angle, u32 more_quadrants = 0) {
  const u32 quadrant = angle.quadrant + more_quadrants;
  const double x = angle.rest, square = -x * x;
  const double value = quadrant % 2 == 0
                           ? x * series<9>(square, [](int i) { return inverse_factorial(2 * i + 1); })
                           : series<9>(square, [](int i) { return inverse_factorial(2 * i); });
  return quadrant % 4 < 2 ? value : -value;
}

INGOT_DEVICE double sin(double x) { return copysign(1.0, x) * sine_of(reduce_angle(fabs(x))); }
INGOT_DEVICE double cos(double x) { return sine_of(reduce_angle(fabs(x)), 1); }

INGOT_DEVICE double tan(double x) {
  const Angle angle = reduce_angle(fabs(x));
  return copysign(1.0, x) * sine_of(angle) / sine_of(angle, 1);
}

// For x from 0 to 1. Halving the angle twice leaves a short series.
INGOT_DEVICE double small_atan(double x) {
  if (x < 0x1p-27) return x;
  for (int i = 0; i < 2; ++i) x /= 1 + sqrt(fma(x, x, 1));
  return 4 * x * series<12>(-x * x, [](int i) { return 1.0 / (2 * i + 1); });
}

INGOT_DEVICE double atan2(double y, double x) {
  if (x != x || y != y) return kNaN;
  const double across = fabs(x), up = fabs(y);
  double angle = small_atan(up == 0 ? 0 : up == across ? 1 : fmin(across, up) / fmax(across, up));
  if (up > across) angle = kHalfPi - angle;
  return copysign(copysign(1.0, x) < 0 ? 2 * kHalfPi - angle : angle, y);
}

INGOT_DEVICE double atan(double x) { return atan2(x, 1.0); }
INGOT_DEVICE double asin(double x) { return atan2(x, sqrt((1 - x) * (1 + x))); }
INGOT_DEVICE double acos(double x) { return atan2(sqrt((1 - x) * (1 + x)), x); }

INGOT_DEVICE double half_exp(double x) { return exp_of({x, 0}) / 2; }

INGOT_DEVICE double cosh(double x) {
  const double root = exp(fabs(x) / 2);  // its square may overflow where the result does not
  return root / 2 * root + 0.5 / root / root;
}

INGOT_DEVICE double sinh(double x) {
  if (fabs(x) > 20) return copysign(cosh(x), x);
  const double less = expm1(fabs(x));
  return copysign((less + less / (less + 1)) / 2, x);
}

INGOT_DEVICE double tanh(double x) {
  const double less = expm1(-2 * fabs(x));
  return copysign(less / (less + 2), x);
}

INGOT_DEVICE double asinh(double x) {
  const double size = fabs(x);
  return copysign(size > 0x1p28 ? log(size) + kLn2 : log1p(size + x * x / (1 + sqrt(fma(x, x, 1)))), x);
}

INGOT_DEVICE double acosh(double x) {
  if (x < 1) return kNaN;
  return x > 0x1p28 ? log(x) + kLn2 : log1p(x - 1 + sqrt((x - 1) * (x + 1)));
}

INGOT_DEVICE double atanh(double x) { return copysign(log1p(2 * fabs(x) / (1 - fabs(x))) / 2, x); }

// The polynomial is the Chebyshev fit of (1 + 2x) exp(x^2) erfc(x), in (x - 4) / (x + 4), for x from 0 to 28.
INGOT_DEVICE double erfc(double x) {
  constexpr double kFit[] = {
      1.2329951186255526,     -0.13962111684056255,    0.015379652102606133,    0.06809705425470212,
      -0.10103906603558063,   0.09373283499798463,     -0.06633036582729279,    0.03716751554242076,
      -0.016197733895959854,  0.005031969952329153,    -0.0007577743061693371,  -0.00019925669640425623,
      0.00015062567141369432, -2.4398609353512906e-05, -1.1232086023404734e-05, 5.706827475068264e-06,
      3.0994402010831546e-07, -8.187662562915786e-07,  5.883230632914435e-08,   1.0181247475149971e-07,
      -9.456271524915692e-09, -8.906208663934622e-09};
  if (x != x) return x;
  const double size = fmin(fabs(x), 28.0);
  const Pair square = exact_product(-size, size);
  const double tail =
      series<22>((size - 4) / (size + 4), [&](int i) { return kFit[i]; }) / (1 + 2 * size) * exp_of(square);
  return x < 0 ? 2 - tail : tail;
}

INGOT_DEVICE double erf(double x) {
  if (!(fabs(x) < 0.5)) return copysign(1 - erfc(fabs(x)), x);
  constexpr double kTwoOverRootPi = 1.1283791670955126;
  return x * (kTwoOverRootPi * series<13>(-x * x, [](int i) { return inverse_factorial(i) / (2 * i + 1); }));
}

// Stirling's series from 12 on, and the reflection formula below 0. Near the roots its error is absolute.
INGOT_DEVICE double lgamma(double x) {
  constexpr double kStirling[] = {1.0 / 12, -1.0 / 360, 1.0 / 1260, -1.0 / 1680, 1.0 / 1188, -691.0 / 360360};
  constexpr double kLogRootTwoPi = 0.9189385332046728;
  if (x == 1 || x == 2) return 0;
  if (x == kInfinity || (x <= 0 && x == rint(x))) return kInfinity;
  double z = x < 0 ? 1 - x : x, product = 1;
  for (; z < 12; ++z) product *= z;
  const double result = (z - 0.5) * (log(z) - 1) + (kLogRootTwoPi - 0.5) +
                        series<6>(1 / (z * z), [&](int i) { return kStirling[i]; }) / z - log(fabs(product));
  return x < 0 ? -log(fabs(sin(2 * kHalfPi * (x - rint(x)))) / (2 * kHalfPi)) - result : result;
}

// The compiler has these four for float.
INGOT_DEVICE float exp(float x) { return __builtin_expf(x); }
INGOT_DEVICE float exp2(float x) { return __builtin_exp2f(x); }
INGOT_DEVICE float log(float x) { return __builtin_logf(x); }
INGOT_DEVICE float log2(float x) { return __builtin_log2f(x); }

INGOT_DEVICE float rsqrt(float x) { return 1 / sqrt(x); }
INGOT_DEVICE double rsqrt(double x) { return 1 / sqrt(x); }

#define INGOT_UNARY(name) \
  INGOT_DEVICE float name(float x) { return static_cast<float>(name(double{x})); }
#define INGOT_BINARY(name) \
  INGOT_DEVICE float name(float x, float y) { return static_cast<float>(name(double{x}, double{y})); }
// clang-format off
INGOT_UNARY(expm1) INGOT_UNARY(log1p) INGOT_UNARY(sin) INGOT_UNARY(cos) INGOT_UNARY(tan) INGOT_UNARY(asin)
INGOT_UNARY(acos) INGOT_UNARY(atan) INGOT_UNARY(sinh) INGOT_UNARY(cosh) INGOT_UNARY(tanh) INGOT_UNARY(asinh)
INGOT_UNARY(acosh) INGOT_UNARY(atanh) INGOT_UNARY(erf) INGOT_UNARY(erfc) INGOT_UNARY(lgamma)
INGOT_BINARY(pow) INGOT_BINARY(fmod) INGOT_BINARY(atan2)
#undef INGOT_UNARY
#undef INGOT_BINARY

// To nearest even. CDNA 2 and 3 have no instruction for it.
INGOT_DEVICE bf16 round_to_bf16(float value) {
  const u32 bits = __builtin_bit_cast(u32, value);
  return {static_cast<u16>(value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
// clang-format on

}  // namespace ingot::math
