// The scalar functions whose meaning C++ leaves open or defines otherwise, for each lane.
#pragma once

#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>

namespace ingot::reference::scalar {

// Unsigned arithmetic wraps; signed overflow would be undefined.
template <class T>
auto wrapping(T x) {
  if constexpr (std::integral<T>) {
    return static_cast<uint64_t>(x);
  } else {
    return x;
  }
}

template <class T>
T add(T a, T b) {
  return static_cast<T>(wrapping(a) + wrapping(b));
}

template <class T>
T sub(T a, T b) {
  return static_cast<T>(wrapping(a) - wrapping(b));
}

template <class T>
T mul(T a, T b) {
  return static_cast<T>(wrapping(a) * wrapping(b));
}

template <class T>
T neg(T x) {
  return static_cast<T>(-wrapping(x));
}

template <class T>
T min(T a, T b) {
  return a < b || std::isnan(a) ? a : b;
}

template <class T>
T max(T a, T b) {
  return a > b || std::isnan(a) ? a : b;
}

// For an ir::Merge or an ir::Reduction.
template <class Kind, class T>
T merge(Kind kind, T old, T update) {
  if (kind == Kind::Sum) return add(old, update);
  if (kind == Kind::Product) return mul(old, update);
  if (kind == Kind::Min) return min(old, update);
  return kind == Kind::Max ? max(old, update) : update;
}

// What `max` leaves any value unchanged against.
template <class T>
constexpr T kLowest = std::integral<T> ? std::numeric_limits<T>::lowest()
                                       : -std::numeric_limits<T>::infinity();

inline int64_t abs(int64_t x) { return x < 0 ? neg(x) : x; }
inline int64_t fmod(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }

inline int64_t div(int64_t a, int64_t b) {
  if (b == -1) return neg(a);
  return b == 0 ? 0 : a / b;
}

inline int64_t pow(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  int64_t result = 1;
  for (uint64_t bits = wrapping(exponent); bits != 0; bits >>= 1, base = mul(base, base)) {
    if ((bits & 1) != 0) result = mul(result, base);
  }
  return result;
}

template <std::floating_point T>
T abs(T x) {
  return std::fabs(x);
}

using std::fmod;
using std::pow;

template <std::floating_point T>
T div(T a, T b) {
  return a / b;
}

// Whether a quotient that was rounded towards zero, and left this rest, was rounded up.
template <class T>
bool rounded_up(T rest, T divisor) {
  return rest != 0 && (rest < 0) != (divisor < 0);
}

template <class T>
T remainder(T a, T b) {
  const T rest = fmod(a, b);
  return rounded_up(rest, b) ? rest + b : rest;
}

inline int64_t floor_div(int64_t a, int64_t b) { return div(a, b) - (rounded_up(fmod(a, b), b) ? 1 : 0); }

// floor(a / b) is one too high where the division rounds up to an integer, as in 1 / 0.1.
template <std::floating_point T>
T floor_div(T a, T b) {
  if (b == 0) return a / b;
  const T rest = fmod(a, b);
  return std::nearbyint((a - rest) / b) - (rounded_up(rest, b) ? 1 : 0);
}

// Saturates and takes NaN to 0, as GPUs do.
template <std::floating_point T>
int64_t to_integer(T x) {
  if (std::fabs(x) < T{0x1p63}) return static_cast<int64_t>(x);
  if (std::isnan(x)) return 0;
  return x < 0 ? kLowest<int64_t> : std::numeric_limits<int64_t>::max();
}

}  // namespace ingot::reference::scalar
