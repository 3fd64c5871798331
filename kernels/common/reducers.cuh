// A reducer folds values into a State. `combine` must not depend on the order of its arguments.
#pragma once

#include "common/scalar.cuh"

namespace ingot {

template <class T>
struct Sum {
  using State = T;
  static INGOT_DEVICE State identity() { return 0; }
  static INGOT_DEVICE State lift(T value, i64 /*index*/) { return value; }
  static INGOT_DEVICE State combine(State a, State b) { return a + b; }
  static INGOT_DEVICE T result(State state, i64 /*count*/) { return state; }
};

template <class T>
struct Mean : Sum<T> {
  static INGOT_DEVICE T result(T state, i64 count) { return state / static_cast<T>(count); }
};

template <class T>
struct Product : Sum<T> {
  static INGOT_DEVICE T identity() { return 1; }
  static INGOT_DEVICE T combine(T a, T b) { return a * b; }
};

// T is float, double or i64.
template <class T>
struct Max : Sum<T> {
  static INGOT_DEVICE T identity() {
    return is_floating<T> ? static_cast<T>(-infinity()) : static_cast<T>(-0x7fffffffffffffffLL - 1);
  }
  static INGOT_DEVICE T combine(T a, T b) { return maximum(a, b); }
  static INGOT_DEVICE bool beats(T a, T b) { return a > b; }
};

template <class T>
struct Min : Sum<T> {
  static INGOT_DEVICE T identity() {
    return is_floating<T> ? static_cast<T>(infinity()) : static_cast<T>(0x7fffffffffffffffLL);
  }
  static INGOT_DEVICE T combine(T a, T b) { return minimum(a, b); }
  static INGOT_DEVICE bool beats(T a, T b) { return a < b; }
};

// The first position of the extreme. NaN beats every number.
template <class Extreme>
struct Position {
  using T = typename Extreme::State;
  struct State {
    T value;
    i64 index;
  };
  static INGOT_DEVICE State identity() { return {Extreme::identity(), 0x7fffffffffffffffLL}; }
  static INGOT_DEVICE State lift(T value, i64 index) { return {value, index}; }
  static INGOT_DEVICE bool beats(T a, T b) { return Extreme::beats(a, b) || (a != a && b == b); }
  static INGOT_DEVICE State combine(State a, State b) {
    return beats(a.value, b.value) || (!beats(b.value, a.value) && a.index < b.index) ? a : b;
  }
  static INGOT_DEVICE i64 result(State state, i64 /*count*/) { return state.index; }
};

template <class T>
using ArgMax = Position<Max<T>>;
template <class T>
using ArgMin = Position<Min<T>>;

// A bit for each lane of the warp whose `value` has the same low kBits as this lane's `wanted`.
template <int kBits>
INGOT_DEVICE u32 lanes_holding(u32 value, u32 wanted) {
  u32 lanes = ~0U;
  INGOT_UNROLL
  for (u32 bit = 1; bit < 1 << kBits; bit *= 2)
    lanes &= ballot((value & bit) != 0) ^ ((wanted & bit) != 0 ? 0 : ~0U);
  return lanes;
}

template <class State>
struct Scanned {
  State before, total;  // `before` leaves the thread's own value out
};

// Over each run of kThreads threads: a warp, which calls it as a whole, or the block. That needs one State of
// shared memory for each warp.
template <class Reducer, int kThreads = 32>
INGOT_DEVICE Scanned<typename Reducer::State> scan_threads(typename Reducer::State value) {
  Scanned<typename Reducer::State> scanned{Reducer::identity(), value};
  INGOT_UNROLL
  for (int mask = 1; mask < 32; mask *= 2) {
    const auto other = shuffle_xor(scanned.total, mask);
    if ((thread_index() & mask) != 0) scanned.before = Reducer::combine(other, scanned.before);
    scanned.total = Reducer::combine(other, scanned.total);
  }
  if constexpr (kThreads > 32) {
    auto* totals = reinterpret_cast<typename Reducer::State*>(shared_memory());
    const u32 warp = thread_index() / 32, lane = thread_index() % 32;
    if (lane == 0) totals[warp] = scanned.total;
    sync_block();
    const auto other = lane < kThreads / 32 ? totals[lane] : Reducer::identity();
    const auto earlier = scan_threads<Reducer>(lane < warp ? other : Reducer::identity()).total;
    scanned = {Reducer::combine(earlier, scanned.before), scan_threads<Reducer>(other).total};
    sync_block();
  }
  return scanned;
}

// Combines the values of each run of kThreads threads, a power of two, and gives all of them the result.
// The whole block calls it. Past 32 threads it needs one State of shared memory for each warp.
template <class Reducer, int kThreads>
INGOT_DEVICE typename Reducer::State combine_threads(typename Reducer::State value) {
  INGOT_UNROLL
  for (int mask = smaller(kThreads, 32) / 2; mask > 0; mask /= 2)
    value = Reducer::combine(value, shuffle_xor(value, mask));
  if constexpr (kThreads > 32) {
    constexpr int kWarps = kThreads / 32;
    auto* partial = reinterpret_cast<typename Reducer::State*>(shared_memory());
    const u32 warp = thread_index() / 32;
    if (thread_index() % 32 == 0) partial[warp] = value;
    sync_block();
    value = combine_threads<Reducer, kWarps>(partial[warp / kWarps * kWarps + thread_index() % kWarps]);
    sync_block();
  }
  return value;
}

}  // namespace ingot
