#include "reference/gemm.h"
#include "reference/primitives.h"

namespace ingot::reference {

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

}  // namespace ingot::reference
