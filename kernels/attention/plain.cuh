// Attention for any float type, head size and strides: what the faster kernels leave.
#pragma once

#include "reducers.cuh"

namespace ingot {

// A warp serves one query and Config::held * 32 of its value columns. Keys pass 32 at a time, one a lane,
// under a running softmax, so no score is stored.
template <class Config, class Problem>
INGOT_DEVICE void plain_attention(const Problem& problem) {
  using Index = typename Problem::Index;
  using Number = typename Config::Number;
  constexpr int kColumns = Config::held * 32;
  const u32 lane = thread_index() % 32, warp = thread_index() / 32;
  const Index task = static_cast<Index>(block_index()) * (Config::threads / 32) + warp;
  const Index parts = blocks_of<Index>(problem.value_size(), kColumns);
  const Index column = task % parts * kColumns + lane, query = task / parts % problem.queries();
  const Index head = task / parts / problem.queries() % problem.heads();
  const Index batch = task / parts / problem.queries() / problem.heads();
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (batch >= problem.batches()) return;

  Number* weights = reinterpret_cast<Number*>(shared_memory()) + warp * 32;
  const Number hidden = -infinity();
  const Index keys = Config::causal ? smaller(problem.keys(), query + 1) : problem.keys();
  Number top = hidden, total = 0, sums[Config::held] = {};
  for (Index first = 0; first < keys; first += 32) {
    Number score = hidden;
    if (const Index key = first + lane; key < keys) {
      Number dot = 0;
      for (Index i = 0; i < problem.head_size(); ++i) {
        dot +=
            widen(problem.q(batch, head, query, i).lane[0]) * widen(problem.k(batch, head, key, i).lane[0]);
      }
      score = dot * Config::scale + problem.bias(batch, head, query, key);
    }
    const Number new_top = maximum(top, combine_threads<Max<Number>, 32>(score));
    const Number origin = new_top == hidden ? 0 : new_top;
    const Number weight = exp(score - origin), decay = exp(top - origin);
    top = new_top;
    total = total * decay + combine_threads<Sum<Number>, 32>(weight);
    weights[lane] = weight;
    sync_warp();
    INGOT_UNROLL
    for (int j = 0; j < Config::held; ++j) {
      if (column + 32 * j >= problem.value_size()) continue;
      Number sum = 0;
      for (Index i = 0; i < smaller<Index>(32, keys - first); ++i) {
        sum += weights[i] * widen(problem.v(batch, head, first + i, column + 32 * j).lane[0]);
      }
      sums[j] = sums[j] * decay + sum;
    }
    sync_warp();
  }

  INGOT_UNROLL
  for (int j = 0; j < Config::held; ++j) {
    if (column + 32 * j >= problem.value_size()) continue;
    problem.write(batch, head, query, column + 32 * j, splat<1>(total == 0 ? 0 : sums[j] / total));
  }
}

}  // namespace ingot
