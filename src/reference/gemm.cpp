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

Tensor evaluate(const ir::op::Dequantize& op, const Call& call) {
  const Tensor &packed = call.inputs[0], scales = dense(call.inputs[1], DType::F32);
  Tensor result = Tensor::allocate(DType::F32, call.shape);
  const int64_t depth = call.shape[1];
  const bool has_nibbles = packed.dtype == DType::I32;
  const Elements elements(packed);
  for_each_block(call.shape[0], depth, [&](int64_t first, int64_t count) {
    std::vector<int64_t> words(has_nibbles ? depth / 8 : 0);
    for (int64_t row = first; row < first + count; ++row) {
      float* out = result.data<float>() + row * depth;
      const float* scale = scales.data<float>() + row * scales.elements() / call.shape[0];
      if (has_nibbles) {
        elements.read(row * packed.shape[1], depth / 8, words.data());
      } else {
        elements.read(row * packed.shape[1], depth, out);
      }
      for (int64_t start = 0; start < depth; start += op.group, scale += has_nibbles ? 2 : 1) {
        for (int64_t i = start; i < start + op.group && has_nibbles; ++i)
          out[i] = static_cast<float>(words[i / 8] >> op.shift_of(static_cast<int>(i % 8)) & 15) - scale[1];
        for (int64_t i = start; i < start + op.group; ++i) out[i] *= scale[0];
      }
    }
  });
  return result;
}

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
