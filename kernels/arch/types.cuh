#pragma once

namespace ingot {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

// Storage only: arithmetic on them happens in float.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};
struct f8 {  // E4M3
  u8 bits;
};
struct q8 {  // a whole number, in two's complement
  u8 bits;
};

template <class A, class B>
constexpr bool is_same = false;
template <class A>
constexpr bool is_same<A, A> = true;

template <class T>
constexpr bool is_half = is_same<T, f16> || is_same<T, bf16>;
template <class T>
constexpr bool is_narrow = is_same<T, f8> || is_same<T, q8>;
template <class T>
constexpr bool is_floating = is_same<T, float> || is_same<T, double>;

// What tensor cores add the products of such elements in.
template <class Element>
struct Accumulator {
  using Type = float;
};
template <>
struct Accumulator<q8> {
  using Type = i32;
};

template <bool kValue>
struct Flag {
  static constexpr bool value = kValue;
};

// The largest power of two that divides a size, up to the 16 bytes of the widest access.
template <int kBytes>
constexpr int widest_access = (kBytes | 16) & -(kBytes | 16);

template <class T, int kLanes>
struct alignas(widest_access<sizeof(T) * kLanes>) Vec {
  T lane[kLanes];
};

}  // namespace ingot
