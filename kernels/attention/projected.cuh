// Self-attention on short sequences, as the epilogue of the Hopper matmul that projects them. A tile is one
// sequence by three panels, which hold the queries, keys and values of the same heads. So none of those
// reaches global memory.
#pragma once

#include "arch/sm90_wgmma_attention.cuh"
#include "attention/query_block.cuh"
#include "matmul/sm90.cuh"

namespace ingot {

template <class Config, class Problem>
class AttendingEpilogue : public WarpEpilogue<Config, Problem> {
  using Base = WarpEpilogue<Config, Problem>;
  static constexpr MatmulLayout kLayout = Config::layout;
  using Half = typename Config::Epilogue::Result;
  using Base::problem_, Base::tile_, Base::warp_, Base::lane_;
  static constexpr int kKeys = Config::tile_keys, kHead = Config::head_size, kHeads = kPanelWidth / kHead;
  static constexpr int kPanelBytes = kLayout.tile_m * kRowBytes;
  static_assert(kLayout.tile_n == 3 * kPanelWidth && kLayout.tile_m % 16 == 0 && kPanelWidth % kHead == 0);

 public:
  using Base::Base;

  INGOT_DEVICE void finish(typename Base::Sums& sums) {
    // The panels take the place of the last tile's, or of the ring.
    this->drain();
    sync_tile();
    write_panels(sums);
    fence_async_shared();
    sync_tile();
    INGOT_ROLLED
    for (u32 row = first_row(); row < smaller<u32>(first_row() + kLayout.row_blocks * 64, problem_.m());
         row += 64) {
      INGOT_ROLLED
      for (int head = 0; head < kHeads; ++head) attend(row, head);
      if constexpr (!Config::narrows) store_rows(row + warp_ % 4 * 16);
    }
    // Or the compiler would keep the old sums, which the next tile's first multiplication names.
    INGOT_UNROLL
    for (auto& block : sums) {
      INGOT_UNROLL
      for (auto& sum : block) sum = 0;
    }
  }

 private:
  INGOT_DEVICE u32 first_row() const { return warp_ / 4 % kLayout.tile_groups * kLayout.row_blocks * 64; }

  INGOT_DEVICE u32 panel(int index) const {
    return this->shared_ + kLayout.strips_at + (warp_ / 4 / kLayout.tile_groups * 3 + index) * kPanelBytes;
  }

  INGOT_DEVICE void sync_tile() const {
    if constexpr (kLayout.tile_groups == 1) {
      sync_group<kLayout.groups>(warp_);
    } else {
      sync_threads(1 + kLayout.groups, 128 * kLayout.groups);
    }
  }

  INGOT_DEVICE void store_rows(u32 first) const {
    fence_async_shared();
    sync_warp();
    if (first < problem_.m() && elect_one()) {
      tma_store(problem_.out, problem_.out_at(tile_.n / 3, static_cast<int>(first), tile_.batch),
                panel(Config::query_panel) + first * kRowBytes);
    }
  }

  // Rows past the sequence become zeros: their weights will be zero, but zero times an infinity is not.
  INGOT_DEVICE void write_panels(const typename Base::Sums& sums) {
    INGOT_UNROLL
    for (int strip = 0; strip < kLayout.strips; ++strip) {
      const u32 row = this->row_of(strip);
      INGOT_UNROLL
      for (int column = 0; column < kPanelWidth; column += 16) {
        u32 pairs[4] = {};
        if (row < problem_.m()) this->finish_block(sums[strip / 3], strip, column, pairs);
        INGOT_UNROLL
        for (int i = 0; i < 4; ++i) pairs[i] = row + lane_ / 4 + i % 2 * 8 < problem_.m() ? pairs[i] : 0;
        store_matrices(block_address<kPanelWidth>(panel(strip % 3) + row * kRowBytes, lane_, column), pairs);
      }
    }
  }

  // The warpgroup's 64 queries from `row` on, in one head of the tile. Results in halves replace them.
  INGOT_DEVICE void attend(u32 row, int head) const {
    const u32 runs = blocks_of<u32>(problem_.queries(), 64);
    const u32 matrix = tile_.batch * problem_.heads() + tile_.n / kLayout.tile_n * kHeads + head;
    const QueryBlock<Config, 64> block(problem_, matrix * runs + runs - 1 - row / 64, warp_ % 4);
    const auto rows_of = [&](int index, u32 first) {
      return describe(panel(index) + first * kRowBytes + head * kHead * 2, kPanelBytes);
    };
    float sums[kHead / 2] = {};
    RunningSoftmax<Config> softmax;
    INGOT_ROLLED
    for (u32 tile = 0; tile < (Config::key_tiles == 1 ? 1 : block.tiles); ++tile) {
      const u32 key = Config::key_tiles == 1 ? 0 : block.first_key_of(tile);
      float scores[kKeys / 2] = {};
      wgmma_fence();
      INGOT_UNROLL
      for (int i = 0; i < kHead / 16; ++i) {
        wgmma<Half, false>(scores, rows_of(Config::query_panel, row) + i * kNextColumns,
                           rows_of(Config::key_panel, key) + i * kNextColumns, i > 0);
      }
      wait(scores);
      block.mask(problem_, scores, tile, key + kKeys >= block.keys);
      softmax.update(scores, sums);
      u32 weights[kKeys / 16][4];
      INGOT_UNROLL
      for (int i = 0; i < kKeys / 4; ++i)
        weights[i / 4][i % 4] = pack_halves<Half>(scores[2 * i], scores[2 * i + 1]);
      pin_registers(sums);
      wgmma_fence();
      INGOT_UNROLL
      for (int i = 0; i < kKeys / 16; ++i)
        wgmma<Half, true>(sums, weights[i], rows_of(Config::value_panel, key) + i * kNextRows, true);
      wait(sums);
    }

    if constexpr (Config::narrows) return block.write(problem_, sums, softmax);
    sync_group<kLayout.groups>(warp_);
    const float empty = block.without_weights(problem_);
    const float scale[2] = {softmax.normalizer(0, empty), softmax.normalizer(1, empty)};
    const u32 strip = panel(Config::query_panel) + (row + warp_ % 4 * 16) * kRowBytes;
    INGOT_UNROLL
    for (int column = 0; column < kHead; column += 16) {
      u32 pairs[4];
      INGOT_UNROLL
      for (int pair = 0; pair < 4; ++pair) {
        const int i = column / 2 + pair * 2;
        pairs[pair] = pack_halves<Half>(sums[i] * scale[pair % 2], sums[i + 1] * scale[pair % 2]);
      }
      store_matrices(block_address<kPanelWidth>(strip, lane_, head * kHead + column), pairs);
    }
  }

  template <int kCount>
  static INGOT_DEVICE void wait(float (&results)[kCount]) {
    wgmma_commit();
    wgmma_wait<0>();
    pin_registers(results);
  }
};

template <class Config, class Problem>
INGOT_DEVICE void projected_attention(const Problem& problem) {
  matmul<Config, AttendingEpilogue>(problem);
}

}  // namespace ingot
