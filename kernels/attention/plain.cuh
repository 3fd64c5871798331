// Attention for any float type, head size and strides: what the faster kernels leave.
#pragma once

#include "attention/sequence.cuh"
#include "common/reducers.cuh"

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
  const Index column = task % parts * kColumns + lane;
  let_later_kernels_start();
  wait_for_earlier_kernels();
  if (task >= problem.tasks()) return;
  Sequence<Config, 1> sequence;
  sequence.locate(problem, task / parts);
  if (sequence.is_idle()) return;
  const u32 batch = sequence.batch, head = sequence.head, query = sequence.first_query;
  const Index row = sequence.query_start + query;

  Number* weights = reinterpret_cast<Number*>(shared_memory()) + warp * 32;
  const Number hidden = -infinity();
  const int begin = sequence.first_key(query), end = sequence.last_key(query) + 1;
  Number top = hidden, total = 0, sums[Config::held] = {};
  for (int first = begin > 0 ? begin : 0; first < end; first += 32) {
    const int key = first + static_cast<int>(lane);
    u32 state = key < end ? kScored : kHidden;
    if constexpr (Config::block_size > 0) {
      if (key < end) state = problem.block(batch, head, query / Config::block_size, key / Config::block_size);
    }
    Number score = hidden;
    if (state != kHidden) {
      Number dot = 0;
      for (Index i = 0; i < problem.head_size(); ++i) {
        dot += widen(problem.q(batch, head, row, i).lane[0]) *
               widen(problem.k(batch, head, sequence.key_start + key, i).lane[0]);
      }
      score = state == kScored ? problem.score(dot * Config::scale, batch, head, query, key)
                               : dot * Config::scale;
    }
    const Number new_top = maximum(top, combine_threads<Max<Number>, 32>(score));
    const Number origin = new_top == hidden ? 0 : new_top;
    const Number weight = exp(score - origin), decay = exp(top - origin);
    top = new_top;
    total = total * decay + combine_threads<Sum<Number>, 32>(weight);
    weights[lane] = without_nan<Config>(weight);
    sync_warp();
    INGOT_UNROLL
    for (int j = 0; j < Config::held; ++j) {
      if (column + 32 * j >= problem.value_size()) continue;
      Number sum = 0;
      for (int i = 0; i < smaller(32, end - first); ++i) {
        sum += weights[i] *
               widen(problem.v(batch, head, sequence.key_start + first + i, column + 32 * j).lane[0]);
      }
      sums[j] = sums[j] * without_nan<Config>(decay) + sum;
    }
    sync_warp();
  }

  const Number scale = total == 0 ? sequence.without_weights(problem) : without_nan<Config>(1 / total);
  INGOT_UNROLL
  for (int j = 0; j < Config::held; ++j) {
    if (column + 32 * j >= problem.value_size()) continue;
    problem.write(batch, head, row, column + 32 * j, splat<1>(sums[j] * scale));
  }
}

}  // namespace ingot
