// Both ends of the Hopper matmul's ring, and the exchange of partial sums under split-k.
#pragma once

#include "arch/sm90_wgmma_narrow.cuh"
#include "matmul/sm90_loaders.cuh"

namespace ingot {

// In sm90_tf32x3.cuh, which other kernels need not read.
template <class Config>
INGOT_DEVICE void split_stages(const TileScheduler<Config>& scheduler, u32 thread);
template <int kDepths, int kSums>
INGOT_DEVICE void multiply_split(float (&sums)[kSums], u32 rows, u32 b, u32 lane, bool accumulate);

// The other kind is in sm90_prologue.cuh.
struct NoPrologue {
  static constexpr bool exists = false, loads_early = true;
  INGOT_DEVICE explicit NoPrologue(const auto&... /*unused*/) {}
};

template <class Config, class Problem, class Loader, class Epilogue, class Prologue = NoPrologue>
class WgmmaLoop {
  using Options = typename Config::MainLoop;
  using Scheduler = TileScheduler<Config>;
  using Element = typename Config::Element;
  using Sum = typename Accumulator<Element>::Type;
  using Sums = typename Epilogue::Sums;
  static constexpr MatmulLayout kLayout = Config::layout;
  // How many lanes of a warp pass the turn on. Those that wrote to the ring each arrive themselves, since
  // racecheck does not follow an order that goes through a third thread.
  static constexpr u32 kTurnLanes = kLayout.ping_pong && Epilogue::writes_stages ? 32 : 1;

 public:
  static constexpr int least_producer_registers = Loader::least_registers;
  static constexpr bool starts_early = Prologue::loads_early;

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
    const u32 share = blocks_of<u32>(problem.next_bytes(), 16 * problem.blocks()) * 16,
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
        refills_(static_cast<int>(scheduler.all_k_tiles()) - kLayout.stages),
        a_(describe(shared + group_ % kLayout.tile_groups * kLayout.row_blocks * 64 * kRowBytes)),
        b_(describe(shared + kLayout.a_bytes, Options::transposed_b ? 64 * kRowBytes : 16)),
        prologue_(problem, scheduler, warp, lane) {}

  INGOT_DEVICE void start() const {
    if constexpr (Prologue::exists) prologue_.load_columns();
  }

  INGOT_DEVICE void skip_tile() {
    ring_.skip(scheduler_.k_tiles), refills_ -= static_cast<int>(scheduler_.k_tiles);
  }

  INGOT_DEVICE void multiply(Sums& sums, Epilogue& epilogue) {
    if constexpr (kLayout.ping_pong) {
      // Without its turn a group could run a whole lap ahead, and take an old phase for the one it wants.
      barrier_wait(shared_ + kLayout.turn_at + 8 * group_, turn_parity_);
      turn_parity_ ^= 1;
    }
    // Or the compiler may put their zeros between the multiplications, which ptxas then serialises.
    if constexpr (kLayout.split_k > 1) pin_registers(sums[0]);
    constexpr bool kPrepares = Epilogue::writes_stages && !Epilogue::checks_late;
    if (!multiply_stages<kPrepares, true>(sums, epilogue)) {
      if constexpr (Epilogue::checks_late) multiply_stages<true, false>(sums, epilogue);
    }
    if constexpr (kLayout.ping_pong) {
      if (lane_ < kTurnLanes) barrier_arrive(shared_ + kLayout.turn_at + 8 * (group_ ^ 1));
    }
    epilogue.prepare_finish();
    wgmma_wait<0>();
    INGOT_UNROLL
    for (int block = 0; block < kLayout.row_blocks; ++block) pin_registers(sums[block]);
    if constexpr (!kLayout.has_one_tile) release(ring_.stage, scheduler_.k_tiles, 1);
    if constexpr (Prologue::exists) prologue_.end_tile(epilogue.first_row());
    refills_ -= static_cast<int>(scheduler_.k_tiles);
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

  // Where the epilogue checks late, the first stages are multiplied as they come, and kept until it knows
  // that it would have left them alone. False if it would not, and all must start again.
  template <bool kPrepares, bool kIsFirstTry>
  INGOT_DEVICE bool multiply_stages(Sums& sums, Epilogue& epilogue) {
    // A small tile's pace is that of the loop's own instructions, so its stages get constant addresses.
    constexpr u32 kUnrolled = kLayout.unrolls && !kPrepares ? kLayout.stages : 1;
    constexpr u32 kLeast = Options::least_k_tiles / kLayout.split_k;
    constexpr int kUnchecked =
        Epilogue::checks_late && kIsFirstTry ? smaller<u32>(smaller(kLayout.stages / 2, 4), kLeast) : 0;
    RingPosition<kLayout.stages> ring = ring_;
    INGOT_ROLLED
    for (u32 first = 0; first < scheduler_.k_tiles; first += kUnrolled) {
      if constexpr (kUnrolled > 1) ring.stage = 0;
      INGOT_UNROLL
      for (u32 i = 0; i < kUnrolled; ++i, ring.advance()) {
        const u32 k_tile = first + i;
        if (k_tile >= scheduler_.k_tiles) break;
        const auto is_at = [&](u32 place) {
          return kIsFirstTry && place % kUnrolled == i && k_tile == place;
        };
        barrier_wait(shared_ + kLayout.full_at + 8 * ring.stage, ring.parity);
        if constexpr (kPrepares) epilogue.prepare_stage(ring.stage);
        multiply_stage(sums, ring, k_tile);
        if (is_at(0)) epilogue.request_tile_operand();
        if (!Epilogue::checks_late && is_at(smaller<u32>(kLeast / 2, kLayout.stages - 1)))
          epilogue.pass_middle();
        const bool checks = kUnchecked > 0 && is_at(kUnchecked - 1);
        if (checks && !epilogue.stages_were_ready()) {
          wgmma_wait<0>();
          sync_group<kLayout.groups>(warp_);
          return false;
        }
        if (static_cast<int>(k_tile) + 1 < kUnchecked) continue;
        wgmma_wait<1>();
        INGOT_UNROLL
        for (int back = 2; back < kUnchecked; ++back) {
          if (checks) release(ring.stage, k_tile, back);
        }
        if (k_tile > 0) release(ring.stage, k_tile, 1);
      }
    }
    ring_ = ring;
    return true;
  }

  INGOT_DEVICE void multiply_stage(Sums& sums, RingPosition<kLayout.stages> ring, u32 k_tile) {
    const u32 offset = ring.stage * (kLayout.stage_bytes / 16);
    if constexpr (Prologue::exists) {
      prologue_.multiply(sums, ring.stage, moved(b_, offset), k_tile);
    } else if constexpr (kLayout.splits_floats) {
      const u32 stage = shared_ + ring.stage * kLayout.stage_bytes;
      barrier_wait(shared_ + kLayout.split_at + 8 * ring.stage, ring.parity);
      multiply_split<Options::panel_bytes / 32>(sums[0], stage + warp_ * 16 * kRowBytes,
                                                stage + kLayout.a_bytes, lane_, k_tile > 0);
    } else {
      multiply_panels(sums, offset, k_tile > 0);
    }
  }

  INGOT_DEVICE void multiply_panels(Sums& sums, u32 offset, bool accumulate) const {
    wgmma_fence();
    INGOT_UNROLL
    for (int k = 0; k < Options::panel_bytes / 32; ++k) {
      INGOT_UNROLL
      for (int block = 0; block < kLayout.row_blocks; ++block) {
        const u64 a = moved(a_, offset + block * 4 * kNextRows + k * kNextColumns),
                  b = moved(b_, offset + k * (Options::transposed_b ? kNextRows : kNextColumns));
        if constexpr (is_narrow<Element>) {
          narrow_wgmma<Element>(sums[block], a, b, accumulate || k > 0);
        } else {
          wgmma<Element, Options::transposed_b>(sums[block], a, b, accumulate || k > 0);
        }
      }
    }
    wgmma_commit();
  }

  // The stage that is `back` before `stage`, which has that k tile. A block may leave once it has had the
  // releases that it waits for, so it must get no others.
  INGOT_DEVICE void release(u32 stage, u32 k_tile, u32 back) const {
    const u32 empty =
        shared_ + kLayout.empty_at + 8 * (stage >= back ? stage - back : stage + kLayout.stages - back);
    const int refills =
        kLayout.has_one_tile ? static_cast<int>(scheduler_.k_tiles) - kLayout.stages : refills_;
    const bool is_refilled = static_cast<int>(k_tile - back) < refills;
    if constexpr (kLayout.multicast > 1) {
      if (is_refilled && lane_ < kLayout.multicast)
        barrier_arrive_remote(address_in_block(empty, scheduler_.part * kLayout.multicast + lane_));
    } else if (lane_ == 0 && (is_refilled || !kLayout.has_one_tile)) {
      barrier_arrive(empty);
    }
  }

  // Each block of the cluster finishes some strips, and gets the others' sums for them. They are added in a
  // fixed order, so every run gives the same bits.
  INGOT_DEVICE void exchange_partial_sums(Sum (&sums)[kLayout.tile_n / 2]) const {
    constexpr int kOthers = kLayout.split_k - 1, kSums = kLayout.partial_bytes / 128;
    const u32 landed = shared_ + kLayout.partials_landed_at + 8 * warp_, part = scheduler_.part;
    const auto inbox = [&](int strip, u32 slot) {
      const u32 own = (warp_ * kLayout.strips + strip) / kLayout.split_k;
      return kLayout.partials_at + (own * kOthers + slot) * kLayout.partial_bytes + lane_ * 16;
    };
    // A gate's sums follow those of the strip itself.
    const auto four = [&](int strip, int i) {
      return sums + i / 16 * kLayout.out_n / 2 + strip * 16 + i % 16;
    };
    if (lane_ == 0)
      barrier_expect(landed, strips_finished<Config>(warp_, part) * kOthers * kLayout.partial_bytes);
    meet_for_exchange();
    INGOT_UNROLL
    for (int strip = 0; strip < kLayout.strips; ++strip) {
      const u32 owner = finisher_of<Config>(warp_, strip), rank = scheduler_.rank_with(owner);
      if (owner == part) continue;
      const u32 to = address_in_block(shared_ + inbox(strip, part - (part > owner ? 1 : 0)), rank);
      INGOT_UNROLL
      for (int i = 0; i < kSums; i += 4) {
        const auto own = [&](int j) { return __builtin_bit_cast(float, four(strip, i)[j]); };
        send(to + i * 128, address_in_block(landed, rank), own(0), own(1), own(2), own(3));
      }
    }
    barrier_wait(landed, 0);
    INGOT_UNROLL
    for (int strip = 0; strip < kLayout.strips; ++strip) {
      if (finisher_of<Config>(warp_, strip) != part) continue;
      INGOT_UNROLL
      for (int i = 0; i < kOthers * kSums; i += 4) {
        const auto others =
            *reinterpret_cast<const Vec<Sum, 4>*>(shared_memory() + inbox(strip, 0) + i * 128);
        INGOT_UNROLL
        for (int j = 0; j < 4; ++j) four(strip, i % kSums)[j] += others.lane[j];
      }
    }
  }

  const Problem& problem_;
  const Scheduler& scheduler_;
  u32 shared_, warp_, lane_, group_, turn_parity_;
  int refills_;  // the k tiles from this tile's first on whose stages are filled again; negative if the ring
                 // has spares
  RingPosition<kLayout.stages> ring_;
  u64 a_, b_;  // descriptors, in the first stage
  Prologue prologue_;
};

}  // namespace ingot
