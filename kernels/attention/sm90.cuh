// Attention on Hopper. Each warpgroup owns 64 queries and keeps their scores and sums in registers while keys
// and values pass through a ring. Several warpgroups share a multiprocessor, so one's softmax overlaps
// another's multiplications. There is no producer warp: its registers would cost a resident block.
#pragma once

#include "arch/sm90_wgmma_attention.cuh"
#include "attention/query_block.cuh"
#include "common/tiles_sm90.cuh"

namespace ingot {

template <class Config>
struct AttentionLayout {
  static constexpr int key_panels = (Config::head_size + 63) / 64,
                       value_panels = (Config::value_size + 63) / 64;
  static constexpr int query_panel_bytes = 64 * kRowBytes, key_panel_bytes = Config::tile_keys * kRowBytes;
  // A group's results leave through the memory that held its queries.
  static constexpr int group_bytes =
      (key_panels > value_panels ? key_panels : value_panels) * query_panel_bytes;
  static constexpr int stage_bytes = (key_panels + value_panels) * key_panel_bytes;

  static constexpr int ring = Config::groups * group_bytes;
  static constexpr int full = ring + Config::stages * stage_bytes;
  static constexpr int empty = full + 8 * Config::stages;
  static constexpr int queries_landed = empty + 8 * Config::stages;
  static_assert(queries_landed + 8 <= Config::shared_bytes - Config::list_bytes);
};

template <class Config, class Problem>
class AttentionBlock {
  using Layout = AttentionLayout<Config>;
  using Half = typename Config::Half;
  static constexpr int kQueries = Config::groups * 64, kKeys = Config::tile_keys;
  using Block = QueryBlock<Config, kQueries>;

 public:
  INGOT_DEVICE explicit AttentionBlock(const Problem& problem)
      : problem_(problem),
        shared_(shared_address(shared_memory())),
        warp_(warp_uniform(thread_index() / 32)),
        lane_(thread_index() % 32),
        block_(problem, problem.backwards() ? block_count() - 1 - block_index() : Block::own_index(problem)) {
  }

  INGOT_DEVICE void run() {
    if (block_.is_idle()) return;
    start();
    float scores[kKeys / 2] = {}, sums[Config::value_size / 2] = {};
    RunningSoftmax<Config> softmax;
    RingPosition<Config::stages> ring;

    barrier_wait(shared_ + Layout::queries_landed, 0);
    if (block_.may_have_no_tiles && block_.tiles == 0) return store_results(sums, softmax);
    barrier_wait(shared_ + Layout::full, 0);
    wgmma_fence();
    multiply_keys(scores, 0);
    wait(scores, sums);

    const auto step = [&](u32 tile, auto is_last) {
      block_.mask(problem_, scores, tile, is_last.value);
      softmax.update(scores, sums);
      u32 weights[kKeys / 16][4];
      INGOT_UNROLL
      for (int i = 0; i < kKeys / 4; ++i)
        weights[i / 4][i % 4] = pack_halves<Half>(scores[2 * i], scores[2 * i + 1]);
      // By now the other groups have most likely left the tile before, so this seldom waits.
      if (Config::groups > 1 && tile > 0) refill(tile - 1);

      const u32 stage = ring.stage;
      ring.advance();
      if constexpr (!is_last.value) barrier_wait(shared_ + Layout::full + 8 * ring.stage, ring.parity);
      if constexpr (is_last.value && Config::packed) clear_foreign_values(stage);
      pin_registers(sums);
      wgmma_fence();
      multiply_values(sums, weights, stage);
      if constexpr (!is_last.value) multiply_keys(scores, ring.stage);
      wait(scores, sums);
      if (lane_ == 0) barrier_arrive(shared_ + Layout::empty + 8 * stage);
      if (Config::groups == 1) refill(tile);
    };
    INGOT_ROLLED
    for (u32 tile = 0; tile + 1 < block_.tiles; ++tile) step(tile, Flag<false>{});
    step(block_.tiles - 1, Flag<true>{});
    store_results(sums, softmax);
  }

 private:
  INGOT_DEVICE u32 group_memory(u32 group) const { return shared_ + group * Layout::group_bytes; }
  INGOT_DEVICE u32 stage_memory(u32 stage) const {
    return shared_ + Layout::ring + stage * Layout::stage_bytes;
  }

  INGOT_DEVICE void start() {
    if (warp_ == 0 && elect_one()) {
      prefetch_map(problem_.q), prefetch_map(problem_.k), prefetch_map(problem_.v);
      if constexpr (!Config::split && !Config::narrows) prefetch_map(problem_.out);
      for (int stage = 0; stage < Config::stages; ++stage) {
        barrier_init(shared_ + Layout::full + 8 * stage, 1);
        barrier_init(shared_ + Layout::empty + 8 * stage, Config::groups * 4);
      }
      barrier_init(shared_ + Layout::queries_landed, 1);
      fence_barrier_init();
    }
    let_later_kernels_start();
    sync_block();
    wait_for_earlier_kernels();
    if (warp_ == 0 && elect_one()) {
      const u32 landed = shared_ + Layout::queries_landed;
      barrier_expect(landed, Config::groups * Layout::key_panels * Layout::query_panel_bytes);
      INGOT_UNROLL
      for (int i = 0; i < Config::groups * Layout::key_panels; ++i) {
        const int group = i / Layout::key_panels, panel = i % Layout::key_panels;
        tma_load(group_memory(group) + panel * Layout::query_panel_bytes, problem_.q,
                 problem_.q_at(panel * kPanelWidth, block_.query_start + block_.first_query + group * 64,
                               block_.batch, block_.head),
                 landed);
      }
      if constexpr (Config::block_size == 0) fill_ring();
    }
    sync_warp();
    if constexpr (Config::block_size > 0) {
      block_.apply_layout(problem_);
      if (warp_ == 0 && elect_one()) fill_ring();
      sync_warp();
    }
  }

  INGOT_DEVICE void fill_ring() const {
    for (u32 tile = 0; tile < smaller<u32>(Config::stages, block_.tiles); ++tile) load_tile(tile);
  }

  INGOT_DEVICE void load_tile(u32 tile) const {
    const u32 stage = tile % Config::stages, full = shared_ + Layout::full + 8 * stage;
    barrier_expect(full, Layout::stage_bytes);
    const u32 row = block_.key_start + block_.first_key_of(tile);
    u32 to = stage_memory(stage);
    INGOT_UNROLL
    for (int panel = 0; panel < Layout::key_panels; ++panel, to += Layout::key_panel_bytes) {
      tma_load(to, problem_.k, problem_.k_at(panel * kPanelWidth, row, block_.batch, block_.head), full);
    }
    INGOT_UNROLL
    for (int panel = 0; panel < Layout::value_panels; ++panel, to += Layout::key_panel_bytes) {
      tma_load(to, problem_.v,
               problem_.v_at(block_.first_column + panel * kPanelWidth, row, block_.batch, block_.head),
               full);
    }
  }

  // Gives the stage of a finished tile to the next one that needs it.
  INGOT_DEVICE void refill(u32 finished) const {
    if (warp_ == 0 && finished + Config::stages < block_.tiles && elect_one()) {
      barrier_wait(shared_ + Layout::empty + 8 * (finished % Config::stages), finished / Config::stages % 2);
      load_tile(finished + Config::stages);
    }
    sync_warp();
  }

  // A sequence's last tile runs on into rows that are not its own. Their weights are zero, but zero times a
  // NaN is not.
  INGOT_DEVICE void clear_foreign_values(u32 stage) const {
    constexpr u32 kChunks = kRowBytes / 16;
    const u32 own = block_.keys - block_.first_key_of(block_.tiles - 1);
    if (own >= kKeys) return;
    auto* chunks =
        reinterpret_cast<Vec<u32, 4>*>(shared_memory() + Layout::ring + stage * Layout::stage_bytes +
                                       Layout::key_panels * Layout::key_panel_bytes);
    for (u32 i = own * kChunks + thread_index(); i < kKeys * kChunks; i += Config::threads) {
      INGOT_UNROLL
      for (int panel = 0; panel < Layout::value_panels; ++panel) chunks[panel * kKeys * kChunks + i] = {};
    }
    fence_async_shared();
    sync_block();
  }

  INGOT_DEVICE void multiply_keys(float (&scores)[kKeys / 2], u32 stage) const {
    const u64 queries = describe(group_memory(warp_ / 4)), keys = describe(stage_memory(stage));
    INGOT_UNROLL
    for (int i = 0; i < Config::head_size / 16; ++i) {
      wgmma<Half, false>(scores, queries + i / 4 * Layout::query_panel_bytes / 16 + i % 4 * kNextColumns,
                         keys + i / 4 * Layout::key_panel_bytes / 16 + i % 4 * kNextColumns, i > 0);
    }
  }

  INGOT_DEVICE void multiply_values(float (&sums)[Config::value_size / 2],
                                    const u32 (&weights)[kKeys / 16][4], u32 stage) const {
    const u64 values =
        describe(stage_memory(stage) + Layout::key_panels * Layout::key_panel_bytes, Layout::key_panel_bytes);
    INGOT_UNROLL
    for (int i = 0; i < kKeys / 16; ++i) wgmma<Half, true>(sums, weights[i], values + i * kNextRows, true);
  }

  static INGOT_DEVICE void wait(float (&scores)[kKeys / 2], float (&sums)[Config::value_size / 2]) {
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(scores);
    pin_registers(sums);
  }

  INGOT_DEVICE void store_results(const float (&sums)[Config::value_size / 2],
                                  const RunningSoftmax<Config>& softmax) const {
    if constexpr (Config::split || Config::narrows) {
      block_.write(problem_, sums, softmax);
    } else {
      sync_group<Config::groups>(warp_);
      // TMA would not stop at the end of a packed sequence.
      if constexpr (Config::packed) {
        if (block_.first_query + warp_ * 16 + 16 > block_.queries)
          return block_.write(problem_, sums, softmax);
      }
      store_strip(sums, softmax);
    }
  }

  INGOT_DEVICE void store_strip(const float (&sums)[Config::value_size / 2],
                                const RunningSoftmax<Config>& softmax) const {
    const float empty = block_.without_weights(problem_);
    const float scale[2] = {softmax.normalizer(0, empty), softmax.normalizer(1, empty)};
    const u32 strip = group_memory(warp_ / 4) + warp_ % 4 * 16 * kRowBytes;
    INGOT_UNROLL
    for (int column = 0; column < Config::value_size; column += 16) {
      u32 pairs[4];
      INGOT_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const int i = column / 2 + pair * 2;
        pairs[pair] = pack_halves<Half>(sums[i] * scale[pair % 2], sums[i + 1] * scale[pair % 2]);
      }
      const u32 panel = strip + column / kPanelWidth * Layout::query_panel_bytes;
      store_matrices(block_address<kPanelWidth>(panel, lane_, column % kPanelWidth), pairs);
    }
    fence_async_shared();
    sync_warp();
    if (!elect_one()) return;
    INGOT_UNROLL
    for (int panel = 0; panel < Layout::value_panels; ++panel) {
      tma_store(
          problem_.out,
          problem_.out_at(block_.first_column + panel * kPanelWidth,
                          block_.query_start + block_.first_query + warp_ * 16, block_.batch, block_.head),
          strip + panel * Layout::query_panel_bytes);
    }
    tma_wait_stores<0>();
  }

  const Problem& problem_;
  u32 shared_, warp_, lane_;
  Block block_;
};

template <class Config, class Problem>
INGOT_DEVICE void attention(const Problem& problem) {
  AttentionBlock<Config, Problem>(problem).run();
}

}  // namespace ingot
