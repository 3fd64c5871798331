// Kernel bodies are templates over two rendered structs. `Config` holds tuning constants. `Problem` is the
// kernel's one parameter: it holds pointers and sizes, and its functions hide every stride and fusion.
//
//   Index                              an unsigned type that holds any coordinate
//   lanes                              how many neighbours along the last axis one access moves
//   live()                             how many elements or rows there are; where a run counts them, it waits
//                                      for earlier kernels, and the grid covers their bound
//   fetch(coordinates...)              loads the epilogue's operands
//   epilogue(value, fetched, lane)     the fused pointwise expression
//   write(coordinates..., values)      rounds and stores results
//   report_overflow()                  for a result that does not fit f16, if checked; `write` calls it
#pragma once

#include "common/faults.cuh"

namespace ingot {

template <class Problem, class Values, class Fetched, class... Coordinates>
INGOT_DEVICE void finish(const Problem& problem, const Values& values, const Fetched& fetched,
                         Coordinates... at) {
  constexpr int kLanes = sizeof(values.lane) / sizeof(values.lane[0]);
  problem.write(at...,
                each_lane<kLanes>([&](int i) { return problem.epilogue(values.lane[i], fetched, i); }));
}

}  // namespace ingot
