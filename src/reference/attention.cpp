#include "reference/attention_rounding.h"
#include "reference/expression.h"
#include "reference/gemm.h"
#include "reference/primitives.h"
#include "reference/softmax.h"

namespace ingot::reference {
namespace {

using Zeroed = ir::op::Attention::Zeroed;

// Some queries of one head of one sequence, against all its keys.
struct Task {
  int64_t batch, head, first_query, rows;
  int64_t queries, keys;                           // of the sequence
  int64_t matrix, query_start = 0, key_start = 0;  // where that lies in the operands
  int64_t shift = 0;                               // from a query to its place in the band
};

// Any place this far out hides as much as one further out.
std::vector<int64_t> places_of(const ir::op::Attention& op, const Call& call) {
  constexpr int64_t kFar = int64_t{1} << 60;
  return transformed(integers_of(call.inputs[op.place_input()]),
                     [&](int64_t place) { return std::clamp(place, -kFar, kFar); });
}

// The keys up to the last that any query may see, so that the rest of a cache costs nothing.
int64_t live_keys(const ir::op::Attention& op, const Call& call) {
  const int64_t keys = call.inputs[1].shape[2];
  if (!op.band.placed || op.band.after == ir::Band::kAll || call.shape[0] == 0) return keys;
  const int64_t end = std::ranges::max(places_of(op, call)) + call.shape[2] + std::min(op.band.after, keys);
  return std::min(std::max<int64_t>(end, 1), keys);
}

std::vector<Task> tasks_of(const ir::op::Attention& op, const Call& call, int64_t keys) {
  constexpr int64_t kRows = 256;
  const int64_t heads = call.shape[1];
  std::vector<Task> tasks;
  const std::vector<int64_t> places = op.band.placed ? places_of(op, call) : std::vector<int64_t>{};
  const auto add = [&](Task task) {
    task.shift = op.band.placed ? places[task.batch] : op.band.from_end ? task.keys - task.queries : 0;
    for (; task.head < heads; ++task.head, ++task.matrix) {
      for (task.first_query = 0; task.first_query < task.queries && task.keys > 0;
           task.first_query += kRows) {
        task.rows = std::min(kRows, task.queries - task.first_query);
        tasks.push_back(task);
      }
    }
  };
  if (op.is_packed()) {
    const std::vector<int64_t> q = integers_of(call.inputs[3]), k = integers_of(call.inputs[4]);
    for (int64_t i = 0; i + 1 < std::ssize(q); ++i) {
      add({.batch = i,
           .queries = q[i + 1] - q[i],
           .keys = k[i + 1] - k[i],
           .query_start = q[i],
           .key_start = k[i]});
    }
  } else {
    for (int64_t i = 0; i < call.shape[0]; ++i)
      add({.batch = i, .queries = call.shape[2], .keys = keys, .matrix = i * heads});
  }
  return tasks;
}

Tensor matrix_of(const Tensor& x, const Task& task) {
  return x.sliced(0, task.batch, 1).sliced(1, task.head, 1).without_leading_axes(2);
}

// From scaled products to what the softmax takes.
template <class T>
void rescore(const ir::op::Attention& op, const Call& call, const Task& task, const Tensor& scores) {
  Tensor changed = scores;
  if (!op.score.empty()) {
    std::vector<Tensor> operands{scores};
    for (size_t i = op.first_score_input(); i < call.inputs.size(); ++i)
      operands.push_back(
          matrix_of(call.inputs[i], task).sliced(0, task.first_query, task.rows).sliced(1, 0, task.keys));
    changed = Tensor::allocate(scores.dtype, scores.shape);
    Expression(op.score, operands, call.symbols).evaluate(0, scores.elements(), Elements(changed), 0);
  }
  for (int64_t row = 0; row < task.rows; ++row) {
    const int64_t query = task.first_query + row, place = query + task.shift;
    std::vector<int64_t> blocks;
    if (op.block_size > 0)
      blocks =
          integers_of(matrix_of(call.inputs[op.layout_input()], task).sliced(0, query / op.block_size, 1));
    for (int64_t key = 0, at = row * task.keys; key < task.keys; ++key, ++at) {
      const int64_t block = blocks.empty() ? 1 : blocks[key / op.block_size];
      const bool hidden = block == 0 || (op.band.before != ir::Band::kAll && place - key > op.band.before) ||
                          (op.band.after != ir::Band::kAll && key - place > op.band.after);
      scores.data<T>()[at] = hidden ? scalar::kLowest<T> : (block == 2 ? scores : changed).data<T>()[at];
    }
  }
}

template <class T>
Tensor attention(const ir::op::Attention& op, const Call& call) {
  Tensor result = call.allocate();
  std::fill_n(result.data<T>(), result.elements(), T{0});
  const int64_t live = live_keys(op, call);
  Tensor q = dense(call.inputs[0], result.dtype), k = dense(call.inputs[1].sliced(2, 0, live), result.dtype),
         v = call.inputs[2].sliced(2, 0, live);
  if (op.is_narrow) q = rounded_queries(q), k = rounded_keys(k), v = rounded_values(dense(v, result.dtype));
  v = dense(v.permuted({0, 1, 3, 2}), result.dtype);
  const std::vector<Task> tasks = tasks_of(op, call, live);
  parallel_for(std::ssize(tasks), [&](int64_t i) {
    const Task& task = tasks[i];
    const int64_t first_row = task.query_start + task.first_query, keys = task.keys;
    const Tensor scores = Tensor::allocate(result.dtype, {task.rows, keys});
    const std::span<T> all(scores.data<T>(), task.rows * keys);
    multiply_transposed(rows_of<const T>(q, task.matrix, first_row, task.rows),
                        rows_of<const T>(k, task.matrix, task.key_start, keys),
                        {all.data(), task.rows, keys, keys});
    for (T& score : all) score *= static_cast<T>(op.scale);
    if (!op.score.empty() || !op.band.is_open() || op.block_size > 0) rescore<T>(op, call, task, scores);
    for (int64_t at = 0; at < task.rows; ++at) {
      const std::span<T> row = all.subspan(at * keys, keys);
      const T peak = largest(row);
      const bool is_zeroed = (op.zeroed == Zeroed::Hidden && peak == scalar::kLowest<T>) ||
                             (op.zeroed == Zeroed::All && !std::isfinite(peak));
      is_zeroed ? std::fill(row.begin(), row.end(), T{0}) : softmax(row);
      if constexpr (std::is_same_v<T, float>) {
        if (op.is_narrow) round_weights(row);
      }
    }
    Matrix<const T> values = rows_of<const T>(v, task.matrix, 0, v.shape[2]);
    values.data += task.key_start;
    values.columns = keys;
    multiply_transposed({all.data(), task.rows, keys, keys}, values,
                        rows_of<T>(result, task.matrix, first_row, task.rows));
  });
  return result;
}

}  // namespace

Tensor evaluate(const ir::op::Attention& op, const Call& call) {
  return call.inputs[0].dtype == DType::F64 ? attention<double>(op, call) : attention<float>(op, call);
}

}  // namespace ingot::reference
