#pragma once

#include <cstdint>

#include "reference/tensor.h"

namespace ingot::reference {

// Row-major, with `stride` elements from one row to the next.
template <class T>
struct Matrix {
  T* data;
  int64_t rows, columns, stride;
};

// Some rows of one matrix in a dense stack of them.
template <class T>
Matrix<T> rows_of(const Tensor& stack, int64_t matrix, int64_t first, int64_t count) {
  const int64_t rows = stack.shape[stack.rank() - 2], columns = stack.shape.back();
  return {stack.data<T>() + (matrix * rows + first) * columns, count, columns, columns};
}

// out = a b', on the calling thread, for each lane.
template <class T>
void multiply_transposed(const Matrix<const T>& a, const Matrix<const T>& b, const Matrix<T>& out);

// The part of one of several products that makes one task.
struct Tile {
  int64_t product, row, rows, column, columns;
};

template <class Body>
void for_each_tile(int64_t products, int64_t rows, int64_t columns, const Body& body) {
  constexpr int64_t kRows = 256, kColumns = 128;
  const int64_t down = blocks_in(rows, kRows), across = blocks_in(columns, kColumns);
  parallel_for(products * down * across, [&](int64_t i) {
    const int64_t row = i / across % down * kRows, column = i % across * kColumns;
    body(Tile{i / across / down, row, std::min(kRows, rows - row), column,
              std::min(kColumns, columns - column)});
  });
}

}  // namespace ingot::reference
