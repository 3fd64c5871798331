// What the sorting kernels share. Each reads a [rows, length] view of values, and gives positions.
//
//   input(row, at), position(row, at)   a value, and where it was in the operator's input
//   keep(row, at, values)               stores a value, for the next kernel, if Config::keeps_values
#pragma once

#include "common/epilogue.cuh"
#include "common/reducers.cuh"

namespace ingot {

// An unsigned number whose order is that of the sort. NaN is the greatest value, and both zeros are equal.
template <class Config, class T>
INGOT_DEVICE auto key_of(T value) {
  using Key = typename Config::Key;
  constexpr Key kSign = Key{1} << (8 * sizeof(T) - 1), kAll = kSign | (kSign - 1);
  Key key = 0;
  if constexpr (is_half<T> || is_floating<T>) {
    if constexpr (is_half<T>) {
      key = value.bits;
    } else {
      key = __builtin_bit_cast(Key, value);
    }
    const auto number = widen(value);
    key = number != number ? kAll : number < 0 ? ~key & kAll : key | kSign;
  } else {
    key = (static_cast<Key>(value) & kAll) ^ (static_cast<i64>(static_cast<T>(-1)) < 0 ? kSign : 0);
  }
  return Config::descending ? key ^ kAll : key;
}

template <class Config, class Problem, class Values, class Index>
INGOT_DEVICE void put_element(const Problem& problem, Index row, Index to, const Values& value,
                              i32 position) {
  if constexpr (Config::keeps_values) problem.keep(row, to, widen_lanes(value));
  finish(problem, splat<1>(i64{position}), problem.fetch(row, to), row, to);
}

// Puts the element `from` in the place `to` of the result.
template <class Config, class Problem, class Index = typename Problem::Index>
INGOT_DEVICE void move_element(const Problem& problem, Index row, Index from, Index to) {
  put_element<Config>(problem, row, to, problem.input(row, from), problem.position(row, from));
}

}  // namespace ingot
