// Moves a caller's strided tensor into or out of the arena. Every plan carries it.
#pragma once

#include "common/scalar.cuh"

namespace ingot {

// The runtime's plan::StridedCopy.
struct StridedCopy {
  static constexpr int kMaxRank = 8;
  const void* source;
  void* destination;
  i64 elements, element_bytes;
  i64 sizes[kMaxRank], source_strides[kMaxRank], destination_strides[kMaxRank];
};

template <class T>
INGOT_DEVICE void copy_element(const StridedCopy& copy, i64 from, i64 to) {
  store_global(static_cast<T*>(copy.destination) + to,
               load_global(static_cast<const T*>(copy.source) + from));
}

template <class Config>
INGOT_DEVICE void strided_copy(const StridedCopy& copy) {
  wait_for_earlier_kernels();
  const i64 step = static_cast<i64>(block_count()) * Config::threads;
  for (i64 i = static_cast<i64>(block_index()) * Config::threads + thread_index(); i < copy.elements;
       i += step) {
    i64 from = 0, to = 0, rest = i;
    INGOT_UNROLL
    for (int axis = StridedCopy::kMaxRank - 1; axis >= 0; --axis) {
      if (copy.sizes[axis] == 1) continue;
      const i64 coordinate = rest % copy.sizes[axis];
      rest /= copy.sizes[axis];
      from += coordinate * copy.source_strides[axis];
      to += coordinate * copy.destination_strides[axis];
    }
    switch (copy.element_bytes) {
      case 1: copy_element<u8>(copy, from, to); break;
      case 2: copy_element<u16>(copy, from, to); break;
      case 4: copy_element<u32>(copy, from, to); break;
      default: copy_element<u64>(copy, from, to);
    }
  }
}

}  // namespace ingot
