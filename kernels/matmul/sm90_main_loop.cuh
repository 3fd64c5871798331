// Both ends of the Hopper matmul's ring, and the exchange of partial sums under split-k.
#pragma once

#include "matmul/sm90_loaders.cuh"

namespace ingot {

// In sm90_tf32x3.cuh, which other kernels need not read.
template <class Config>
INGOT_DEVICE void split_stages(const TileScheduler<Config>& scheduler, u32 thread);
template <int kDepths, int kSums>
INGOT_DEVICE void multiply_split(float (&sums)[kSums], u32 rows, u32 b, u32 lane, bool accumulate);

template <class Config, class Problem, class Loader, class Epilogue>
class WgmmaLoop {
  using Options = typename Config::MainLoop;
  using Scheduler = TileScheduler<Config>;
  using Sums = typename Epilogue::Sums;
  static constexpr MatmulLayout kLayout = Config::layout;
  // How many lanes of a warp pass the turn on. Those that wrote to the ring each arrive themselves, since
  // racecheck does not follow an order that goes through a third thread.
  static constexpr u32 kTurnLanes = kLayout.ping_pong && Epilogue::writes_stages ? 32 : 1;

 public:
  static constexpr int least_producer_registers = Loader::least_registers;

  static INGOT_DEVICE void prefetch_maps(const Problem& problem) {
    prefetch_map(problem.b);
    if constexpr (kLayout.gated) prefetch_map(problem.gate);
    prefetch_map(problem.a);
  }

  // Each lane of one warp calls it.
  static INGOT_DEVICE void init_barriers(u32 shared, u32 lane) {
    if (lane < kLayout.stages) {
      barrier_init(shared + kLayout.full_at + 8 * lane, 1);
      barrier_init(shared + kLayout.empty_at + 8 * lane, kLayout.tile_groups * 4 * kLayout.multicast);
      if constexpr (kLayout.splits_floats)
        barrier_init(shared + kLayout.split_at + 8 * lane, kLayout.splitting_threads);
    }
    if (lane < 2) barrier_init(shared + kLayout.turn_at + 8 * lane, 4 * kTurnLanes);
  }

  static INGOT_DEVICE void produce(const Problem& problem, const Scheduler& scheduler, u32 shared) {
    if (Config::counted && scheduler.first_unit >= scheduler.units) return;
    u32 early = Options::b_is_weight ? smaller<u32>(kLayout.stages, scheduler.k_tiles) : 0;
    Loader first(problem, scheduler, scheduler.tile(scheduler.first_unit));
    if constexpr (Options::b_is_weight) load_weights_early(first, scheduler, shared, early);
    wait_for_earlier_kernels();

    RingPosition<kLayout.stages> ring;
    const auto feed = [&](Loader& loader) {
      INGOT_ROLLED
      for (u32 k_tile = 0; k_tile < scheduler.k_tiles; ++k_tile, ring.advance(), loader.advance()) {
        const u32 stage = shared + ring.stage * kLayout.stage_bytes,
                  full = shared + kLayout.full_at + 8 * ring.stage;
        if (k_tile >= early) {
          barrier_wait(shared + kLayout.empty_at + 8 * ring.stage, ring.parity ^ 1);
          barrier_expect(full, kLayout.loaded_bytes);
          loader.load_b(stage, full);
        }
        loader.load_a(stage, full);
      }
    };
    feed(first);
    early = 0;
    for (u32 unit = scheduler.first_unit + scheduler.unit_stride; unit < scheduler.units;
         unit += scheduler.unit_stride) {
      Loader next(problem, scheduler, scheduler.tile(unit));
      feed(next);
    }

    // Memory would be idle while this kernel ends and the next starts.
    const u32 share = blocks_of<u32>(problem.next_bytes(), 16 * block_count()) * 16,
              start = block_index() * share;
    if (start < problem.next_bytes())
      prefetch_bytes(problem.next_weights() + start, smaller<u32>(share, problem.next_bytes() - start));
  }

  static INGOT_DEVICE void assist(const Scheduler& scheduler, u32 thread) {
    if constexpr (kLayout.splits_floats) split_stages(scheduler, thread);
  }

  // After it the other blocks' barriers exist, and their inboxes are free. Blocks that multicast have met at
  // their start.
  static INGOT_DEVICE void meet_for_exchange() {
    constexpr bool kReusesRing = kLayout.ring_reuse != RingReuse::None;
    if constexpr (kReusesRing) arrive_in_cluster();
    if constexpr (kReusesRing || kLayout.multicast == 1) wait_for_cluster();
  }

  INGOT_DEVICE WgmmaLoop(const Problem& problem, const Scheduler& scheduler, u32 shared, u32 warp, u32 lane)
      : problem_(problem),
        scheduler_(scheduler),
        shared_(shared),
        warp_(warp),
        lane_(lane),
        group_(warp / 4),
        turn_parity_(group_ ^ 1),
        refills_(static_cast<int>(scheduler.all_k_tiles()) - kLayout.stages) {}

  INGOT_DEVICE void skip_tile() {
    ring_.skip(scheduler_.k_tiles), refills_ -= static_cast<int>(scheduler_.k_tiles);
  }

  INGOT_DEVICE void multiply(Sums& sums, Epilogue& epilogue, bool owns_rows) {
    if constexpr (kLayout.ping_pong) {
      // Without its turn a group could run a whole lap ahead, and take an old phase for the one it wants.
      barrier_wait(shared_ + kLayout.turn_at + 8 * group_, turn_parity_);
      turn_parity_ ^= 1;
    }
    // Or the compiler may put their zeros between the multiplications, which ptxas then serialises.
    if constexpr (kLayout.split_k > 1) pin_registers(sums[0]);
    u32 previous = 0;
    INGOT_ROLLED
    for (u32 k_tile = 0; k_tile < scheduler_.k_tiles; ++k_tile, ring_.advance()) {
      barrier_wait(shared_ + kLayout.full_at + 8 * ring_.stage, ring_.parity);
      epilogue.prepare_stage(ring_.stage);
      const u32 stage = shared_ + ring_.stage * kLayout.stage_bytes;
      if constexpr (kLayout.splits_floats) {
        barrier_wait(shared_ + kLayout.split_at + 8 * ring_.stage, ring_.parity);
        multiply_split<Options::panel_bytes / 32>(sums[0], stage + warp_ * 16 * kRowBytes,
                                                  stage + kLayout.a_bytes, lane_, k_tile > 0);
      } else {
        multiply_stage(sums, stage, k_tile > 0);
      }
      if (k_tile == 0 && owns_rows) epilogue.request_tile_operand();
      wgmma_wait<1>();
      if (k_tile > 0) release(previous);
      previous = ring_.stage;
    }
    if constexpr (kLayout.ping_pong) {
      if (lane_ < kTurnLanes) barrier_arrive(shared_ + kLayout.turn_at + 8 * (group_ ^ 1));
    }
    epilogue.prepare_finish();
    wgmma_wait<0>();
    INGOT_UNROLL
    for (int block = 0; block < kLayout.row_blocks; ++block) pin_registers(sums[block]);
    release(previous);
    if constexpr (kLayout.ping_pong) skip_tile();
    if constexpr (kLayout.split_k > 1) exchange_partial_sums(sums[0]);
  }

 private:
  // Weights do not depend on the previous kernel, so the ring takes `stages` of them before the wait for it.
  static INGOT_DEVICE void load_weights_early(Loader ahead, const Scheduler& scheduler, u32 shared,
                                              u32 stages) {
    for (u32 stage = 0; stage < stages; ++stage, ahead.advance()) {
      const u32 full = shared + kLayout.full_at + 8 * stage;
      barrier_expect(full, kLayout.loaded_bytes);
      ahead.load_b(shared + stage * kLayout.stage_bytes, full);
    }
    // With a single wave there is time for one row of tiles to bring the rest as far as L2.
    if constexpr (!Options::transposed_b) {
      const Tile tile = scheduler.tile(scheduler.first_unit);
      if (scheduler.units <= scheduler.unit_stride &&
          (Options::batches_share_b ? tile.batch == 0 : tile.m < kLayout.tile_m * kLayout.multicast_m)) {
        for (u32 k_tile = stages; k_tile < scheduler.k_tiles; ++k_tile, ahead.advance()) ahead.prefetch_b();
      }
    }
  }

  INGOT_DEVICE void multiply_stage(Sums& sums, u32 stage, bool accumulate) const {
    const u64 a = describe(stage + group_ % kLayout.tile_groups * kLayout.row_blocks * 64 * kRowBytes);
    const u64 b = describe(stage + kLayout.a_bytes, Options::transposed_b ? 64 * kRowBytes : 16);
    wgmma_fence();
    INGOT_UNROLL
    for (int k = 0; k < Options::panel_bytes / 32; ++k) {
      INGOT_UNROLL
      for (int block = 0; block < kLayout.row_blocks; ++block) {
        wgmma<typename Config::Element, Options::transposed_b>(
            sums[block], a + block * 4 * kNextRows + k * kNextColumns,
            b + k * (Options::transposed_b ? kNextRows : kNextColumns), accumulate || k > 0);
      }
    }
    wgmma_commit();
  }

  // A block may leave once it has had the releases that it waits for, so it must get no others.
  INGOT_DEVICE void release(u32 stage) {
    const u32 empty = shared_ + kLayout.empty_at + 8 * stage;
    if constexpr (kLayout.multicast > 1) {
      if (refills_-- > 0 && lane_ < kLayout.multicast)
        barrier_arrive_remote(address_in_block(empty, scheduler_.part * kLayout.multicast + lane_));
    } else if (lane_ == 0) {
      barrier_arrive(empty);
    }
  }

  // Each block of the cluster owns the rows of some warps, and gets the others' sums for them. They are added
  // in a fixed order, so every run gives the same bits.
  INGOT_DEVICE void exchange_partial_sums(float (&sums)[kLayout.tile_n / 2]) const {
    constexpr int kOthers = kLayout.split_k - 1;
    const u32 shared = shared_address(shared_memory()), owner = finisher_of<Config>(warp_);
    const u32 inbox =
        kLayout.partials_at + warp_ % kLayout.finishing_warps * kOthers * kLayout.partial_bytes + lane_ * 16;
    const u32 landed = shared + kLayout.partials_landed_at + 8 * warp_;
    meet_for_exchange();
    if (scheduler_.part != owner) {
      const u32 slot = scheduler_.part - (scheduler_.part > owner ? 1 : 0),
                rank = scheduler_.rank_with(owner);
      const u32 to = address_in_block(shared + inbox + slot * kLayout.partial_bytes, rank);
      const u32 barrier = address_in_block(landed, rank);
      INGOT_UNROLL
      for (int i = 0; i < kLayout.tile_n / 2; i += 4)
        send(to + i * 128, barrier, sums[i], sums[i + 1], sums[i + 2], sums[i + 3]);
      return;
    }
    if (lane_ == 0) barrier_expect(landed, kOthers * kLayout.partial_bytes);
    barrier_wait(landed, 0);
    INGOT_ROLLED
    for (int slot = 0; slot < kOthers; ++slot) {
      INGOT_UNROLL
      for (int i = 0; i < kLayout.tile_n / 2; i += 4) {
        const auto part = *reinterpret_cast<const Vec<float, 4>*>(shared_memory() + inbox +
                                                                  slot * kLayout.partial_bytes + i * 128);
        INGOT_UNROLL
        for (int j = 0; j < 4; ++j) sums[i + j] += part.lane[j];
      }
    }
  }

  const Problem& problem_;
  const Scheduler& scheduler_;
  u32 shared_, warp_, lane_, group_, turn_parity_;
  int refills_;  // stages that are filled for a second time or later; negative if the ring has spares
  RingPosition<kLayout.stages> ring_;
};

}  // namespace ingot
