// The constants of the Hopper matmul's cost model, in clocks unless they are shares. They are fitted to
// timings on an H100: benchmarks/fit_cost_model.py takes those, and rewrites the values here.
#pragma once

namespace ingot::codegen {

struct MatmulCosts {
  // One k tile of the main loop. "A row" is one row of either operand.
  double store_row = 0.2;         // TMA's store to shared memory
  double fetch_row = 0.32;        // from L2, when the GPU is otherwise idle
  double fetch_row_busy = 2;      // more, when every multiprocessor fetches
  double unshared_a = 0.35;       // the share of a's fetch that multicast does not divide
  double unshared_b = 0.55;       // the same of b's
  double barriers = 100;          // the least that a k tile takes
  double load_latency = 1060;     // the stages in flight divide it
  double starved_slowdown = 1.1;  // with three stages or fewer
  double cold_row = 0.15;         // a row of weights that comes from DRAM

  // One result of the epilogue.
  double tma_result = 0.08;
  double scattered_result = 0.25;
  double instruction = 0.0093;
  double hidden_share = 0.8;  // of the epilogue, behind another tile's main loop

  double memory_bytes_per_clock = 1780;  // of the whole GPU

  // Once for each launch.
  double start = 1420;
  double start_busy = 2030;    // more, when every multiprocessor has a block
  double blocked_next = 1200;  // the next kernel finds no room to start early
  double multicast_start = 450;
  double split_part = 240;   // for each part of k
  double split_sum = 0.124;  // for each sum that is exchanged
};

}  // namespace ingot::codegen
