// A batch of small products in fp16 or bf16, one for each warp. The operands go straight from memory into
// mma, so they may lie in any way.
#pragma once

#include "arch/sm80.cuh"
#include "common/epilogue.cuh"
#include "common/lanes.cuh"

namespace ingot {

// The 8 elements from `first` on along k, as pairs. `load(k)` gives a vector whose length divides `depth`.
template <class Config, class Index, class Load>
INGOT_DEVICE Vec<u32, 4> load_run(Index first, Index depth, Load load) {
  using Vector = decltype(load(first));
  constexpr int kLanes = sizeof(Vector) / 2;
  Vec<typename Config::Half, 8> run;
  INGOT_UNROLL
  for (int i = 0; i < 8; i += kLanes) {
    const Vector part = !Config::ragged || first + i < depth ? load(first + i) : Vector{};
    INGOT_UNROLL
    for (int j = 0; j < kLanes; ++j) run.lane[i + j] = part.lane[j];
  }
  return __builtin_bit_cast(Vec<u32, 4>, run);
}

// The sums pass through shared memory, so that the warp stores neighbouring results even where rows are odd.
template <class Config, class Problem, class Index>
INGOT_DEVICE void finish_matrix(const Problem& problem,
                                const float (&sums)[Config::tile_m / 16][Config::tile_n / 2], Index batch) {
  constexpr int kLanes = Problem::lanes, kTogether = 4, kPitch = Config::pitch;
  float* matrix = reinterpret_cast<float*>(shared_memory()) + thread_index() / 32 * Config::tile_m * kPitch;
  INGOT_UNROLL
  for (int i = 0; i < Config::tile_m / 16 * Config::tile_n / 2; i += 2) {
    const int block = i / (Config::tile_n / 2), sum = i % (Config::tile_n / 2);
    const u32 row = block * 16 + WarpLanes::row_of(sum) * 8 + WarpLanes::first_row();
    *reinterpret_cast<Vec<float, 2>*>(matrix + row * kPitch + WarpLanes::column_of(sum) +
                                      WarpLanes::first_column()) = {sums[block][sum], sums[block][sum + 1]};
  }
  sync_warp();
  const Index results = problem.m() * problem.n();
  INGOT_ROLLED
  for (Index first = thread_index() % 32 * kLanes; first < results; first += kTogether * 32 * kLanes) {
    const auto for_each_vector = [&](auto function) {
      INGOT_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        const Index at = first + i * 32 * kLanes;
        if (at < results) function(i, at / problem.n(), at % problem.n());
      }
    };
    // All loads go before the first store, which the compiler must assume to overlap them.
    typename Problem::Fetched fetched[kTogether] = {};
    for_each_vector([&](int i, Index row, Index column) { fetched[i] = problem.fetch(batch, row, column); });
    for_each_vector([&](int i, Index row, Index column) {
      finish(problem, *reinterpret_cast<const Vec<float, kLanes>*>(matrix + row * kPitch + column),
             fetched[i], batch, row, column);
    });
  }
}

template <class Config, class Problem>
INGOT_DEVICE void small_matrices(const Problem& problem) {
  using Index = typename Problem::Index;
  constexpr int kRows = Config::tile_m / 8, kColumns = Config::tile_n / 8;  // of a lane
  const Index batch = Index{block_index()} * (Config::threads / 32) + thread_index() / 32;
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (batch >= problem.batches()) return;

  float sums[kRows / 2][kColumns * 4] = {};
  INGOT_ROLLED
  for (Index step = 0; step < problem.depth(); step += 32) {
    // mma takes k in any order that both operands share. So a lane has 8 neighbours, for two of them.
    const Index first = step + thread_index() % 4 * 8;
    // Rows past the end repeat the last: their results are never stored.
    const auto a = each_lane<kRows>([&](int i) {
      const Index row = smaller<Index>(i * 8 + WarpLanes::first_row(), problem.m() - 1);
      return load_run<Config>(first, problem.depth(), [&](Index k) { return problem.a(batch, row, k); });
    });
    const auto b = each_lane<kColumns>([&](int i) {
      const Index row = smaller<Index>(i * 8 + WarpLanes::first_row(), problem.n() - 1);
      return load_run<Config>(first, problem.depth(), [&](Index k) { return problem.b(batch, row, k); });
    });
    INGOT_UNROLL
    for (int i = 0; i < kRows * kColumns; ++i) {
      const int pair = i / (kRows / 2 * kColumns) * 2, block = i / kColumns % (kRows / 2),
                column = i % kColumns;
      const auto &upper = a.lane[2 * block].lane, &lower = a.lane[2 * block + 1].lane;
      const u32 left[4] = {upper[pair], lower[pair], upper[pair + 1], lower[pair + 1]};
      mma<typename Config::Half>(sums[block] + column * 4, left, b.lane[column].lane[pair],
                                 b.lane[column].lane[pair + 1]);
    }
  }
  finish_matrix<Config>(problem, sums, batch);
}

}  // namespace ingot
