// The only file that includes Eigen, which is slow to compile.
#include "reference/gemm.h"

#include <Eigen/Core>

#include "reference/primitives.h"
#include "reference/scalar.h"

namespace ingot::reference {
namespace {

template <class T>
auto mapped(const Matrix<T>& x) {
  using Dense = Eigen::Matrix<std::remove_const_t<T>, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  using Target = std::conditional_t<std::is_const_v<T>, const Dense, Dense>;
  return Eigen::Map<Target, Eigen::Unaligned, Eigen::OuterStride<>>(x.data, x.rows, x.columns,
                                                                    Eigen::OuterStride<>(x.stride));
}

}  // namespace

template <class T>
void multiply_transposed(const Matrix<const T>& a, const Matrix<const T>& b, const Matrix<T>& out) {
  if constexpr (std::is_same_v<T, float>) {
    mapped(out).noalias() = mapped(a) * mapped(b).transpose();
  } else {
    // The other lanes are rare, and Eigen's integers would overflow rather than wrap.
    for (int64_t i = 0; i < out.rows; ++i) {
      for (int64_t j = 0; j < out.columns; ++j) {
        T sum = 0;
        for (int64_t k = 0; k < a.columns; ++k) {
          sum = scalar::add(sum, scalar::mul(a.data[i * a.stride + k], b.data[j * b.stride + k]));
        }
        out.data[i * out.stride + j] = sum;
      }
    }
  }
}

template void multiply_transposed(const Matrix<const float>&, const Matrix<const float>&,
                                  const Matrix<float>&);
template void multiply_transposed(const Matrix<const double>&, const Matrix<const double>&,
                                  const Matrix<double>&);
template void multiply_transposed(const Matrix<const int64_t>&, const Matrix<const int64_t>&,
                                  const Matrix<int64_t>&);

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
