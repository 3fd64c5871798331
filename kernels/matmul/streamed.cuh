// A linear layer of up to 16 rows on Hopper, whose time is that of reading its weights. Each multiprocessor
// takes a run of columns. One thread streams their weights through a ring, and starts before the kernels
// before it have ended. Eight warps share each stage along k, and their sums are added in a fixed order.
//
// A stage holds 1 KiB of k for a *group* of up to 16 columns, or of up to 8 and their gates. The weights are
// mma's left operand. A *round* takes a few groups through all of k, and ends with their epilogue.
//
// Weights of 8 or 4 bits are unpacked in registers. They may meet more rows, of which a block then takes 16.
#pragma once

#include "arch/sm90.cuh"
#include "common/epilogue.cuh"
#include "common/reducers.cuh"
#include "matmul/packed.cuh"
#include "matmul/streamed_layout.h"

namespace ingot {

template <class Config, class Problem>
class StreamedMatmul {
  using Index = typename Problem::Index;
  using Half = typename Config::Half;
  static constexpr StreamedLayout kLayout = Config::layout;
  static constexpr u32 kWarps = StreamedLayout::warps, kThreads = kWarps * 32, kChunk = kLayout.chunk;
  static constexpr u32 kRows = kLayout.rows, kRound = kLayout.round, kWidth = kLayout.width,
                       kSpan = kLayout.span;
  static constexpr u32 kRowBlocks = (kRows + 7) / 8, kChunks = (Config::k + kChunk - 1) / kChunk;
  static constexpr u32 kVectors = (kSpan / 8 + kThreads - 1) / kThreads;  // of each row, for a thread
  static constexpr u32 kStages = kLayout.stages, kConsumerBarrier = 1;
  // The ring then never turns, and the products need not wait for one another.
  static constexpr bool kHoldsAll =
      Config::groups == kRound && kStages == kRound * kChunks && kSpan >= Config::k;
  using Sums = float[kRound][kRowBlocks][2][4];  // in two chains

  struct Slot {
    u32 index = 0, parity = 0;
    INGOT_DEVICE void advance() {
      if (++index == kStages) index = 0, parity ^= 1;
    }
  };

 public:
  INGOT_DEVICE explicit StreamedMatmul(const Problem& problem) : problem_(problem) {}

  INGOT_DEVICE void run() {
    if (thread_index() < kStages)
      barrier_init(full(thread_index()), 1), barrier_init(empty(thread_index()), kWarps);
    fence_barrier_init();
    let_later_kernels_start();
    sync_block();
    if (warp_uniform(warp_) < kWarps) {
      consume();
    } else if (elect_one()) {
      produce();
    }
  }

 private:
  INGOT_DEVICE u32 full(u32 slot) const { return shared_ + kLayout.barriers + slot * 8; }
  INGOT_DEVICE u32 empty(u32 slot) const { return full(kStages + slot); }
  // Blocks that read the same weights are neighbours, and so run at the same time.
  INGOT_DEVICE u32 row_parts() const { return Config::splits_rows ? blocks_of<u32>(problem_.m(), kRows) : 1; }
  INGOT_DEVICE Index first_row() const { return block_index() % row_parts() * kRows; }
  INGOT_DEVICE Index column_of(u32 group) const {
    return (block_index() / row_parts() * Config::groups + group) * kWidth;
  }
  static INGOT_DEVICE u32 scales_of(Slot slot, u32 matrix) {
    return kLayout.scales_at + (slot.index * (kLayout.gated ? 2 : 1) + matrix) * kLayout.scale_box_pitch;
  }

  // A large model's weights would push everything else out of L2, such as the next kernels' code.
  static INGOT_DEVICE void load_box(u32 to, const TensorMap& map, Coordinates at, u32 barrier) {
    if constexpr (Config::evicts) {
      tma_load_once(to, map, at, barrier);
    } else {
      tma_load(to, map, at, barrier);
    }
  }

  INGOT_DEVICE void load_stage(Slot slot, u32 group, u32 chunk) const {
    const Coordinates at{0, static_cast<int>(column_of(group)), static_cast<int>(chunk * kWarps), 0};
    const u32 stage = shared_ + slot.index * kLayout.stage_bytes;
    if constexpr (!kHoldsAll) barrier_wait(empty(slot.index), slot.parity ^ 1);
    barrier_expect(full(slot.index), kLayout.loaded_bytes);
    load_box(stage, problem_.weights, at, full(slot.index));
    if constexpr (kLayout.gated) load_box(stage + kLayout.box_bytes, problem_.gates, at, full(slot.index));
    if constexpr (kLayout.bits < 16) {
      const Coordinates first{
          static_cast<int>(chunk * kChunk / Config::group * 4 / sizeof(typename Config::Scale)), at.y, 0, 0};
      load_box(shared_ + scales_of(slot, 0), problem_.weights_scales, first, full(slot.index));
      if constexpr (kLayout.gated)
        load_box(shared_ + scales_of(slot, 1), problem_.gates_scales, first, full(slot.index));
    }
  }

  // More stages in flight than fill memory's pipeline would only queue, ahead of the loads that a running
  // kernel waits for.
  INGOT_DEVICE void produce() const {
    Slot slot, landing;
    u32 count = 0;
    INGOT_ROLLED
    for (u32 first = 0; first < Config::groups; first += kRound) {
      INGOT_ROLLED
      for (u32 chunk = 0; chunk < kChunks; ++chunk) {
        INGOT_ROLLED
        for (u32 group = first; group < smaller<u32>(first + kRound, Config::groups);
             ++group, slot.advance()) {
          if (count++ >= Config::in_flight)
            barrier_wait(full(landing.index), landing.parity), landing.advance();
          load_stage(slot, group, chunk);
        }
      }
    }
  }

  // Adds up each row's values over the block. Each use has a `place` of its own.
  INGOT_DEVICE void sum_rows(float (&values)[kRows], u32 place) const {
    auto* sums = reinterpret_cast<float*>(shared_memory() + kLayout.statistics) + place * kRows * kWarps;
    INGOT_UNROLL
    for (u32 row = 0; row < kRows; ++row) {
      const float sum = combine_threads<Sum<float>, 32>(values[row]);
      if (lane_ == 0) sums[row * kWarps + warp_] = sum;
    }
    sync_threads(kConsumerBarrier, kThreads);
    INGOT_UNROLL
    for (u32 row = 0; row < kRows; ++row) {
      const auto parts = reinterpret_cast<const Vec<float, 4>*>(sums + row * kWarps);
      const auto pairs = each_lane<4>([&](int i) { return parts[0].lane[i] + parts[1].lane[i]; });
      values[row] = (pairs.lane[0] + pairs.lane[1]) + (pairs.lane[2] + pairs.lane[3]);
    }
  }

  static INGOT_DEVICE u32 offset_of(u32 vector) { return (thread_index() + vector * kThreads) * 8; }

  INGOT_DEVICE void store_input(u32 row, u32 offset, const Vec<u32, 4>& pairs) const {
    *reinterpret_cast<Vec<u32, 4>*>(shared_memory() + kLayout.inputs + row * kLayout.pitch + offset * 2) =
        pairs;
  }

  // Calls `visit(row, vector)` for this thread's share of the span that starts at `first`.
  template <class Visit>
  static INGOT_DEVICE void each_vector(u32 first, const Visit& visit) {
    INGOT_UNROLL
    for (u32 vector = 0; vector < kVectors; ++vector) {
      if (offset_of(vector) >= smaller<u32>(kSpan, Config::k - first)) continue;
      INGOT_UNROLL
      for (u32 row = 0; row < kRows; ++row) visit(row, vector);
    }
  }

  // Rows past the last repeat it.
  INGOT_DEVICE auto input(u32 row, Index column) const {
    return problem_.a(0, smaller<Index>(first_row() + row, problem_.m() - 1), column);
  }

  INGOT_DEVICE void load_span(u32 first) const {
    using Pairs = Vec<u32, 4>;
    Pairs held[kRows][kVectors];
    each_vector(first, [&](u32 row, u32 vector) {
      held[row][vector] = __builtin_bit_cast(Pairs, input(row, first + offset_of(vector)));
    });
    each_vector(first, [&](u32 row, u32 vector) { store_input(row, offset_of(vector), held[row][vector]); });
  }

  // Every block normalises the whole input. The first stores what other kernels read of it.
  template <class Fetched>
  INGOT_DEVICE void load_normalized(const Fetched (&fetched)[kVectors]) const {
    decltype(input(0, 0)) held[kRows][kVectors];
    float means[kRows] = {}, squares[kRows] = {};
    const auto each_value = [&](auto visit) {
      each_vector(0, [&](u32 row, u32 vector) {
        INGOT_UNROLL
        for (const auto value : held[row][vector].lane) visit(row, widen(value));
      });
    };
    each_vector(0, [&](u32 row, u32 vector) { held[row][vector] = input(row, offset_of(vector)); });
    if constexpr (Config::is_centred) {
      each_value([&](u32 row, float value) { means[row] += value; });
      sum_rows(means, 0);
      INGOT_UNROLL
      for (float& mean : means) mean *= 1.0F / Config::k;
    }
    each_value([&](u32 row, float value) { squares[row] += (value - means[row]) * (value - means[row]); });
    sum_rows(squares, 1);
    each_vector(0, [&](u32 row, u32 vector) {
      const float scale = rsqrt(squares[row] * (1.0F / Config::k) + Config::epsilon);
      const auto results = each_lane<8>([&](int i) {
        return problem_.norm_epilogue((widen(held[row][vector].lane[i]) - means[row]) * scale,
                                      fetched[vector], i);
      });
      store_input(row, offset_of(vector), pack_words<Half>(results));
      if (block_index() == 0 && row < problem_.m())
        problem_.keep(row, offset_of(vector), widen_lanes(held[row][vector]), results);
    });
  }

  // Calls `multiply(group, weights)` with this warp's line of each column, as four operands of 32 bytes.
  template <class Multiply>
  INGOT_DEVICE void each_stage(u32 groups, Slot& slot, bool has_work, const Multiply& multiply) const {
    // Lines of 128 bytes, by warp and then by column. The lower half of the operand may be the gates.
    const u32 line = warp_ * kWidth + smaller(lane_ % (kLayout.gated ? 8 : 16), kWidth - 1);
    const u32 start = (kLayout.gated ? lane_ / 8 % 2 * kLayout.box_bytes : 0) + line * 128;
    INGOT_UNROLL
    for (u32 group = 0; group < kRound; ++group) {
      if (group >= groups) break;
      if constexpr (!kHoldsAll) barrier_wait(full(slot.index), slot.parity);
      u32 weights[4][4];
      INGOT_UNROLL
      for (u32 i = 0; i < 4 && has_work; ++i) {
        load_matrices(weights[i], shared_ + slot.index * kLayout.stage_bytes + start +
                                      ((i * 2 + lane_ / 16) ^ line % 8) * 16);
      }
      if (has_work) multiply(group, weights);
      if constexpr (!kHoldsAll) {
        sync_warp();
        if (lane_ == 0) barrier_arrive(empty(slot.index));
      }
      slot.advance();
    }
  }

  // This warp's share of a chunk, for up to a round of groups.
  INGOT_DEVICE void multiply(Sums& sums, u32 chunk, u32 groups, Slot& slot) const {
    const u32 first = chunk * kChunk + warp_ * kLayout.line;
    const bool has_work = Config::k % kChunk == 0 || first < Config::k;
    if constexpr (kLayout.bits < 16) {
      const PackedLine<Config> line(first, has_work);
      each_stage(groups, slot, has_work, [&](u32 group, const u32(&weights)[4][4]) {
        line.multiply(sums[group], weights, scales_of(slot, 0), scales_of(slot, 1));
      });
    } else {
      u32 inputs[kRowBlocks][2][4];
      INGOT_UNROLL
      for (u32 i = 0; i < kRowBlocks * 2 && has_work; ++i) {
        const u32 row = smaller(i / 2 * 8 + lane_ % 8, kRows - 1),
                  column = first % kSpan + i % 2 * 32 + lane_ / 8 * 8;
        load_matrices(inputs[i / 2][i % 2], shared_ + kLayout.inputs + row * kLayout.pitch + column * 2);
      }
      each_stage(groups, slot, has_work, [&](u32 group, const u32(&weights)[4][4]) {
        INGOT_UNROLL
        for (u32 i = 0; i < 4 * kRowBlocks; ++i) {
          const u32* right = inputs[i / 4][i % 4 / 2] + i % 2 * 2;
          mma<Half>(sums[group][i / 4][i % 2], weights[i % 4], right[0], right[1]);
        }
      });
    }
  }

  // As [warps, rows, groups, 16]. Rounds take two such places in turn, so one barrier a round is enough.
  static INGOT_DEVICE float* partial_sums(u32 first_group) {
    return reinterpret_cast<float*>(shared_memory() + kLayout.sums +
                                    first_group / kRound % 2 * kLayout.round_bytes);
  }

  INGOT_DEVICE void store_sums(const Sums& sums, float* partial) const {
    INGOT_UNROLL
    for (u32 i = 0; i < kRound * kRowBlocks * 4; ++i) {
      const u32 group = i / 4 / kRowBlocks, block = i / 4 % kRowBlocks,
                row = block * 8 + lane_ % 4 * 2 + i % 2;
      if (row < kRows)
        partial[((warp_ * kRows + row) * kRound + group) * 16 + i / 2 % 2 * 8 + lane_ / 4] =
            sums[group][block][0][i % 4] + sums[group][block][1][i % 4];
    }
  }

  static INGOT_DEVICE float total_of(const float* partial) {
    float total = 0;
    INGOT_UNROLL
    for (u32 warp = 0; warp < kWarps; ++warp) total += partial[warp * kRows * kRound * 16];
    return total;
  }

  INGOT_DEVICE auto fetch_scales() const {
    struct {
      typename Problem::norm_Fetched of[kVectors];
    } fetched{};
    each_vector(0, [&](u32 row, u32 vector) {
      if (row == 0) fetched.of[vector] = problem_.norm_fetch(0, offset_of(vector));
    });
    return fetched;
  }

  // The result that this thread finishes in a round.
  struct Result {
    Index row, column;
    bool exists;
  };

  INGOT_DEVICE Result result_in(u32 first_group) const {
    const u32 place = thread_index() % 16, group = first_group + thread_index() / 16 % kRound;
    const Index own = thread_index() / 16 / kRound, row = first_row() + own,
                column = column_of(group) + place;
    return {row, column,
            (!Config::splits_rows || own < kRows) && place < kWidth && group < Config::groups &&
                column < Config::n && row < problem_.m()};
  }

  // The epilogue's operands that are weights, such as a bias.
  INGOT_DEVICE auto stage(const Result& result) const {
    return result.exists ? problem_.stage(0, result.row, result.column) : typename Problem::Staged{};
  }

  template <class Load>
  INGOT_DEVICE void run_round(Sums& sums, u32 first, Slot& slot, const Load& load_input) const {
    if constexpr (kHoldsAll) {
      load_input(0);
      INGOT_UNROLL
      for (u32 i = 0; i < kStages; ++i) barrier_wait(full(i), 0);
      sync_threads(kConsumerBarrier, kThreads);
      INGOT_UNROLL
      for (u32 chunk = 0; chunk < kChunks; ++chunk) multiply(sums, chunk, kRound, slot);
    } else {
      INGOT_ROLLED
      for (u32 chunk = 0; chunk < kChunks; ++chunk) {
        if (chunk * kChunk % kSpan == 0 && (first == 0 || kSpan < Config::k)) {
          if (chunk > 0) sync_threads(kConsumerBarrier, kThreads);
          load_input(chunk * kChunk);
          sync_threads(kConsumerBarrier, kThreads);
        }
        multiply(sums, chunk, Config::groups - first, slot);
      }
    }
  }

  INGOT_DEVICE void consume() const {
    const auto load_input = [&] {
      if constexpr (Config::has_norm) {
        return [this, scales = fetch_scales()](u32 /*first*/) { load_normalized(scales.of); };
      } else {
        return [this](u32 first) { load_span(first); };
      }
    }();
    auto staged = stage(result_in(0));
    wait_for_earlier_kernels();
    Slot slot;
    INGOT_ROLLED
    for (u32 first = 0; first < Config::groups; first += kRound) {
      const Result result = result_in(first);
      typename Problem::Fetched fetched{};
      if (result.exists) fetched = problem_.fetch(0, result.row, result.column);
      if (first > 0) staged = stage(result);
      Sums sums = {};
      run_round(sums, first, slot, load_input);
      store_sums(sums, partial_sums(first));
      sync_threads(kConsumerBarrier, kThreads);
      if (!result.exists) continue;
      const float* own = partial_sums(first) + thread_index();
      if constexpr (kLayout.gated) staged.gate = total_of(own + 8);
      problem_.write(0, result.row, result.column,
                     splat<1>(problem_.epilogue(total_of(own), fetched, 0, staged)));
    }
  }

  const Problem& problem_;
  const u32 shared_ = shared_address(shared_memory()), warp_ = thread_index() / 32,
            lane_ = thread_index() % 32;
};

template <class Config, class Problem>
INGOT_DEVICE void streamed_matmul(const Problem& problem) {
  StreamedMatmul<Config, Problem>(problem).run();
}

}  // namespace ingot
