#pragma once

#include <numeric>
#include <span>

#include "reference/scalar.h"

namespace ingot::reference {

template <class T>
T largest(std::span<T> row) {
  return std::accumulate(row.begin(), row.end(), scalar::kLowest<T>, scalar::max<T>);
}

template <class T>
void softmax(std::span<T> row) {
  const T peak = largest(row);
  double sum = 0;
  for (T& x : row) {
    x = std::exp(x - peak);
    sum += x;
  }
  for (T& x : row) x /= static_cast<T>(sum);
}

}  // namespace ingot::reference
