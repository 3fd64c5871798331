// Matrix products and attention.
#include "reference/expression.h"
#include "reference/gemm.h"
#include "reference/primitives.h"
#include "reference/softmax.h"

namespace ingot::reference {
namespace {

// Some rows of one matrix in a dense stack of them.
template <class T>
Matrix<T> rows_of(const Tensor& stack, int64_t matrix, int64_t first, int64_t count) {
  const int64_t rows = stack.shape[stack.rank() - 2], columns = stack.shape.back();
  return {stack.data<T>() + (matrix * rows + first) * columns, count, columns, columns};
}

template <class T>
Tensor attention(const ir::op::Attention& op, const Call& call) {
  Tensor result = call.allocate();
  const Tensor q = dense(call.inputs[0], result.dtype), k = dense(call.inputs[1], result.dtype);
  const Tensor v = dense(call.inputs[2].permuted({0, 1, 3, 2}), result.dtype);
  const Expression bias(op.bias, {call.inputs.begin() + 3, call.inputs.end()}, call.symbols);
  const int64_t queries = q.shape[2], keys = k.shape[2];

  for_each_tile(q.shape[0] * q.shape[1], queries, 1, [&](const Tile& tile) {
    std::vector<T> scores(tile.rows * keys);
    multiply_transposed(rows_of<const T>(q, tile.product, tile.row, tile.rows),
                        rows_of<const T>(k, tile.product, 0, keys), {scores.data(), tile.rows, keys, keys});
    for (T& score : scores) score *= static_cast<T>(op.scale);
    if (!op.bias.empty()) {
      const Tensor added = Tensor::allocate(lane_of(bias.dtype()), {std::ssize(scores)});
      bias.evaluate((tile.product * queries + tile.row) * keys, std::ssize(scores), Elements(added), 0);
      with_lane(added.dtype, [&]<class Bias>(Bias) {
        for (size_t i = 0; i < scores.size(); ++i) scores[i] += static_cast<T>(added.data<Bias>()[i]);
      });
    }
    for (int64_t i = 0; i < tile.rows; ++i) {
      const std::span<T> row(scores.data() + i * keys, keys);
      std::span<T> seen = op.causal ? row.first(std::min(keys, tile.row + i + 1)) : row;
      if (largest(seen) == scalar::kLowest<T>) seen = row.first(0);
      softmax(seen);
      std::fill(row.begin() + std::ssize(seen), row.end(), T{0});
    }
    multiply_transposed({scores.data(), tile.rows, keys, keys},
                        rows_of<const T>(v, tile.product, 0, v.shape[2]),
                        rows_of<T>(result, tile.product, tile.row, tile.rows));
  });
  return result;
}

}  // namespace

Tensor evaluate(const ir::op::MatMul& /*op*/, const Call& call) {
  Tensor result = call.allocate();
  if (result.elements() == 0) return result;
  const Tensor a = dense(call.inputs[0], result.dtype), b = dense(call.inputs[1], result.dtype);
  const int64_t rows = result.shape[result.rank() - 2], columns = result.shape.back();
  with_lane(result.dtype, [&]<class T>(T) {
    for_each_tile(result.elements() / (rows * columns), rows, columns, [&](const Tile& tile) {
      Matrix<T> out = rows_of<T>(result, tile.product, tile.row, tile.rows);
      out.data += tile.column;
      out.columns = tile.columns;
      multiply_transposed(rows_of<const T>(a, tile.product, tile.row, tile.rows),
                          rows_of<const T>(b, tile.product, tile.column, tile.columns), out);
    });
  });
  return result;
}

Tensor evaluate(const ir::op::Attention& op, const Call& call) {
  return call.inputs[0].dtype == DType::F64 ? attention<double>(op, call) : attention<float>(op, call);
}

}  // namespace ingot::reference
