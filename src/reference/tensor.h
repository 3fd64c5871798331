// Strided tensors, and the one way that the evaluator reads and writes their elements.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/parallel.h"
#include "base/types.h"

namespace ingot::reference {

using Sizes = std::vector<int64_t>;

struct Tensor {
  DType dtype = DType::F32;
  Sizes shape;
  Sizes strides;  // like the offset, they count elements
  int64_t offset = 0;
  std::shared_ptr<void> storage;

  static Tensor allocate(DType dtype, const Sizes& shape);
  static Tensor of(const HostTensor& host);

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t elements() const { return count_elements(shape); }
  bool is_dense() const;
  template <class T>
  T* data() const {
    return static_cast<T*>(storage.get()) + offset;
  }

  Tensor permuted(const std::vector<int>& order) const;
  Tensor sliced(int axis, int64_t start, int64_t length, int64_t step = 1) const;
  Tensor broadcast(const Sizes& to) const;
  Tensor reshaped(const Sizes& to) const;  // copies where strides cannot express it
  Tensor without_leading_axes(int count) const;
};

// Work is done in three lanes: float for floats of up to 32 bits, double for F64, and int64_t for the rest.
DType lane_of(DType dtype);

// Calls body(T{}) with the lane's type.
template <class Body>
decltype(auto) with_lane(DType dtype, const Body& body) {
  if (!is_float(dtype)) return body(int64_t{});
  if (dtype == DType::F64) return body(double{});
  return body(float{});
}

// A tensor's elements in row-major order. T is the type of its lane; writing rounds.
class Elements {
 public:
  explicit Elements(const Tensor& tensor);

  // `shift` is added to the tensor's offset.
  template <class T>
  void read(int64_t first, int64_t count, T* out, int64_t shift = 0) const;
  template <class T>
  void write(int64_t first, int64_t count, const T* values) const;

 private:
  template <class Body>
  void for_each_run(int64_t first, int64_t count, const Body& body) const;

  Tensor merged_;  // neighbouring axes are one where their strides allow
};

// The tensors have one shape and one lane.
void copy(const Tensor& from, const Tensor& to);
Tensor dense(const Tensor& x, DType dtype);  // x itself if it is that already

inline std::vector<int64_t> integers_of(const Tensor& x) {
  std::vector<int64_t> values(x.elements());
  Elements(x).read(0, std::ssize(values), values.data());
  return values;
}

// So many elements are worth a task of their own.
constexpr int64_t kTaskElements = 1 << 15;

inline int64_t blocks_in(int64_t total, int64_t block) { return (total + block - 1) / block; }

// Calls body(first, count) in parallel over `total` items of `item_elements` each. The blocks do not depend
// on the number of cores, so neither do results.
template <class Body>
void for_each_block(int64_t total, int64_t item_elements, const Body& body) {
  const int64_t block = blocks_in(kTaskElements, std::max<int64_t>(item_elements, 1));
  parallel_for(blocks_in(total, block),
               [&](int64_t i) { body(i * block, std::min(block, total - i * block)); });
}

}  // namespace ingot::reference
