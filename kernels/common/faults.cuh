// How a kernel tells the host what a run could not compute.
#pragma once

#include "common/scalar.cuh"

namespace ingot {

// The first fault stays, since later ones may only follow from it. The host clears the word between runs.
INGOT_DEVICE void report_fault(u32* error_word, i64 fault) {
  if (*static_cast<volatile u32*>(error_word) == 0) store_global(error_word, static_cast<u32>(fault));
}

// An index out of range is reported, clears `is_valid` and is read as 0, so that no access strays.
template <class Index>
INGOT_DEVICE Index checked_index(i64 index, Index size, bool wrap_negative, bool& is_valid, u32* error_word,
                                 i64 fault) {
  if (wrap_negative && index < 0) index += static_cast<i64>(size);
  if (index >= 0 && index < static_cast<i64>(size)) return static_cast<Index>(index);
  report_fault(error_word, fault);
  is_valid = false;
  return 0;
}

// Whether a finite value would be infinite as an f16.
template <int kLanes>
INGOT_DEVICE bool overflows_f16(const Vec<float, kLanes>& values) {
  constexpr float kRoundsUp = 65520;
  bool any = false;
  INGOT_UNROLL
  for (const float value : values.lane) any |= (fabs(value) >= kRoundsUp) & (fabs(value) < infinity());
  return any;
}

}  // namespace ingot
