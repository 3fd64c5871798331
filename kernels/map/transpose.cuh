// A pointwise chain in which one operand is contiguous down the columns, and the result along the rows. A
// thread turns a small block in its registers, so both move whole vectors, without shared memory.
#pragma once

#include "common/epilogue.cuh"

namespace ingot {

// `problem.turned(batch, row, column)` loads `Config::rows` elements down a column of that operand.
template <class Config, class Problem>
INGOT_DEVICE void transpose(const Problem& problem) {
  using Index = typename Problem::Index;
  constexpr int kLanes = Problem::lanes;
  const Index i = static_cast<Index>(block_index()) * Config::threads + thread_index();
  // A warp is a few threads across and the rest down, so that it uses whole sectors on both sides.
  const Index down = problem.rows() / Config::rows,
              strips = blocks_of<Index>(problem.columns(), Config::across * kLanes);
  const Index row = i / Config::across % down * Config::rows, strip = i / Config::across / down;
  const Index batch = strip / strips,
              column = (strip % strips * Config::across + i % Config::across) * kLanes;
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (i >= problem.threads() || column >= problem.columns()) return;

  const auto block = each_lane<kLanes>([&](int x) { return problem.turned(batch, row, column + x); });
  const auto fetched = each_lane<Config::rows>([&](int y) { return problem.fetch(batch, row + y, column); });
  INGOT_UNROLL
  for (int y = 0; y < Config::rows; ++y) {
    const auto values = each_lane<kLanes>([&](int x) { return widen(block.lane[x].lane[y]); });
    finish(problem, values, fetched.lane[y], batch, row + y, column);
  }
}

}  // namespace ingot
