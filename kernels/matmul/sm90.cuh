// Matmul and convolution on Hopper, as three policies around one pipeline. The tile scheduler says which
// tiles a block computes. In the main loop, one producer thread fills a ring of stages by TMA, and one or two
// consumer warpgroups multiply from it with wgmma. The epilogue takes the sums from there.
//
// All three read Config::layout. Config::MainLoop and Config::Epilogue belong to one each.
#pragma once

#include "matmul/sm90_epilogue.cuh"
#include "matmul/sm90_main_loop.cuh"

namespace ingot {

// A cluster works through units, from `first_unit` in strides: a tile, or the tiles that share their loads.
template <class Scheduler, class Problem>
concept TileSchedulerPolicy = requires(const Problem& problem, const Scheduler& scheduler, u32 unit) {
  Scheduler(problem);
  u32{scheduler.first_unit}, u32{scheduler.unit_stride}, u32{scheduler.units};
  Tile{scheduler.tile(unit)};
  u32{scheduler.part}, u32{scheduler.first_k_tile}, u32{scheduler.k_tiles};  // this block's share of k
};

// One object serves a consumer warp.
template <class Epilogue, class Problem>
concept EpiloguePolicy = requires(const Problem& problem, Epilogue& epilogue, typename Epilogue::Sums& sums,
                                  u32 n) {
  bool{Epilogue::aims_early};       // `aim_at` reads only weights
  bool{Epilogue::writes_stages};    // in `prepare_stage`
  bool{Epilogue::checks_late};      // `stages_were_ready` tells whether the first ones needed that
  bool{Epilogue::needs_registers};  // all that the producer can spare
  Epilogue::prefetch_maps(problem);
  Epilogue(problem, n, n, n);
  // For each tile, in this order:
  epilogue.aim_at(Tile{}), epilogue.start();
  epilogue.request_tile_operand(), bool{epilogue.stages_were_ready()};
  epilogue.prepare_stage(n), epilogue.pass_middle(), epilogue.prepare_finish();
  epilogue.finish(sums);
  epilogue.end();  // once
};

// `produce` is the producer thread's, and `assist` that of any warps after its own. One object serves a
// consumer warp.
template <class Loop, class Scheduler, class Epilogue, class Problem>
concept MainLoopPolicy = requires(const Problem& problem, const Scheduler& scheduler, Loop& loop,
                                  Epilogue& epilogue, typename Epilogue::Sums& sums, u32 n) {
  int{Loop::least_producer_registers};
  bool{Loop::starts_early};  // `start` reads only weights
  Loop::prefetch_maps(problem), Loop::init_barriers(n, n);
  Loop::produce(problem, scheduler, n), Loop::assist(scheduler, n), Loop::meet_for_exchange();
  Loop(problem, scheduler, n, n, n);
  loop.start();                   // once
  loop.multiply(sums, epilogue);  // one tile; after it, the strips that this block finishes have whole sums
  loop.skip_tile();               // one that the other warpgroup takes
};

template <class Config, class Loop, class Epilogue, class Problem, class Scheduler>
INGOT_DEVICE void consume(const Problem& problem, const Scheduler& scheduler, u32 shared, u32 warp) {
  constexpr MatmulLayout kLayout = Config::layout;
  constexpr u32 kTurns = kLayout.ping_pong ? 2 : 1;
  const u32 lane = thread_index() % 32, group = warp / 4;
  Loop loop(problem, scheduler, shared, warp, lane);
  Epilogue epilogue(problem, kLayout.split_k > 1 ? scheduler.part : 0, warp, lane);
  typename Epilogue::Sums sums = {};
  u32 unit = scheduler.first_unit;
  if (kLayout.ping_pong && group == 1) unit += scheduler.unit_stride, loop.skip_tile();
  const auto aim = [&] {
    if (unit < scheduler.units) epilogue.aim_at(scheduler.tile(unit));
  };
  // Biases come from DRAM, which takes longer than a short main loop.
  if constexpr (Epilogue::aims_early) aim();
  if constexpr (Loop::starts_early) loop.start();
  wait_for_earlier_kernels();
  if constexpr (!Epilogue::aims_early) aim();
  if constexpr (!Loop::starts_early) loop.start();

  for (; unit < scheduler.units; unit += kTurns * scheduler.unit_stride, aim()) {
    epilogue.start();
    loop.multiply(sums, epilogue);
    epilogue.finish(sums);
    if constexpr (kLayout.has_one_tile) break;
  }
  epilogue.end();
}

template <class Config, class Scheduler, class Loop, class Epilogue, class Problem>
requires TileSchedulerPolicy<Scheduler, Problem> && EpiloguePolicy<Epilogue, Problem> &&
    MainLoopPolicy<Loop, Scheduler, Epilogue, Problem>
        INGOT_DEVICE void run_pipeline(const Problem& problem) {
  constexpr MatmulLayout kLayout = Config::layout;
  static_assert(kLayout.is_valid && kLayout.row_bytes == kRowBytes);
  const u32 shared = shared_address(shared_memory()), warp = warp_uniform(thread_index() / 32);
  if (warp == kLayout.warps && elect_one()) Loop::prefetch_maps(problem), Epilogue::prefetch_maps(problem);
  if (const u32 i = thread_index(); i < 32) {
    Loop::init_barriers(shared, i);
    // Each warp has one for its tile operand, and one for its partial sums.
    if (i < 2 * kLayout.warps) barrier_init(shared + kLayout.tile_operand_landed_at + 8 * i, 1);
    fence_barrier_init();
  }
  let_later_kernels_start();
  const Scheduler scheduler(problem);
  if constexpr (kLayout.multicast > 1) {
    sync_cluster();
  } else {
    sync_block();
  }
  // A counted matmul has clusters with nothing to do.
  const bool exchanges = kLayout.split_k > 1 && scheduler.first_unit < scheduler.units;
  // All warps arrive here or none does: on an H100, a producer that arrived alone hung the block.
  if (exchanges && kLayout.ring_reuse == RingReuse::None && kLayout.multicast == 1) arrive_in_cluster();

  constexpr int kProducerRegisters = Epilogue::needs_registers ? Loop::least_producer_registers : 40;
  if (warp >= kLayout.warps) {
    if constexpr (kLayout.trades_registers) shrink_registers<kProducerRegisters>();
    if (warp == kLayout.warps && elect_one()) Loop::produce(problem, scheduler, shared);
    if (warp > kLayout.warps) Loop::assist(scheduler, thread_index() - (kLayout.warps + 1) * 32);
    if (exchanges) sync_warp(), Loop::meet_for_exchange();
  } else {
    if constexpr (kLayout.trades_registers) grow_registers<(504 - kProducerRegisters) / 2>();
    consume<Config, Loop, Epilogue>(problem, scheduler, shared, warp);
  }
}

template <class Config, template <class, class> class EpilogueOf = WarpEpilogue, class Problem>
INGOT_DEVICE void matmul(const Problem& problem) {
  using Scheduler = TileScheduler<Config>;
  using Epilogue = EpilogueOf<Config, Problem>;
  if constexpr (Config::MainLoop::convolution) {
    run_pipeline<Config, Scheduler, WgmmaLoop<Config, Problem, PatchLoader<Config, Problem>, Epilogue>,
                 Epilogue>(problem);
  } else {
    run_pipeline<Config, Scheduler, WgmmaLoop<Config, Problem, MatrixLoader<Config, Problem>, Epilogue>,
                 Epilogue>(problem);
  }
}

}  // namespace ingot
