#include "runtime/layout.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/parallel.h"

namespace ingot::runtime {
namespace {

template <int kBytes>
void copy_row(std::byte* to, int64_t to_step, const std::byte* from, int64_t from_step, int64_t count) {
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(to + i * to_step * kBytes, from + i * from_step * kBytes, kBytes);
}

void copy_axis(const CopyAxes& axes, size_t axis, std::byte* to, const std::byte* from, int64_t bytes) {
  const int64_t count = axes.sizes[axis];
  const int64_t from_step = axes.source_strides[axis], to_step = axes.destination_strides[axis];
  if (axis + 1 < axes.sizes.size()) {
    for (int64_t i = 0; i < count; ++i) {
      copy_axis(axes, axis + 1, to + i * to_step * bytes, from + i * from_step * bytes, bytes);
    }
  } else if (from_step == 1 && to_step == 1) {
    std::memmove(to, from, count * bytes);
  } else {
    const auto row = bytes == 1   ? copy_row<1>
                     : bytes == 2 ? copy_row<2>
                     : bytes == 4 ? copy_row<4>
                                  : copy_row<8>;
    row(to, to_step, from, from_step, count);
  }
}

}  // namespace

bool is_dense(const TensorView& tensor, const std::vector<int>& order) {
  if (tensor.strides.empty()) {
    return order.empty() || tensor.shape.empty() ||
           is_dense({nullptr, tensor.dtype, tensor.shape, dense_strides(tensor.shape)}, order);
  }
  int64_t stride = 1;
  for (size_t i = tensor.shape.size(); i-- > 0;) {
    const size_t axis = order.empty() ? i : order[i];
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != stride) return false;
    stride *= tensor.shape[axis];
  }
  return true;
}

CopyAxes copy_axes(const TensorView& from, const TensorView& to) {
  const auto source = from.strides.empty() ? dense_strides(from.shape) : from.strides;
  const auto destination = to.strides.empty() ? dense_strides(to.shape) : to.strides;
  std::vector<size_t> order(from.shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(
      order, [&](size_t a, size_t b) { return std::abs(destination[a]) > std::abs(destination[b]); });
  CopyAxes axes;
  for (const size_t axis : order) {
    const int64_t size = from.shape[axis];
    if (size == 1) continue;
    if (!axes.sizes.empty() && axes.source_strides.back() == source[axis] * size &&
        axes.destination_strides.back() == destination[axis] * size) {
      axes.sizes.back() *= size;
      axes.source_strides.back() = source[axis];
      axes.destination_strides.back() = destination[axis];
    } else {
      axes.sizes.push_back(size);
      axes.source_strides.push_back(source[axis]);
      axes.destination_strides.push_back(destination[axis]);
    }
  }
  return axes.sizes.empty() ? CopyAxes{{1}, {1}, {1}} : axes;
}

void copy_on_host(const TensorView& from, const TensorView& to) {
  if (count_elements(from.shape) == 0) return;
  copy_axis(copy_axes(from, to), 0, static_cast<std::byte*>(to.data),
            static_cast<const std::byte*>(from.data), size_of(from.dtype));
}

HostTensor to_host_tensor(const TensorView& tensor) {
  HostTensor copy = HostTensor::allocate(tensor.dtype, tensor.shape);
  copy_on_host(tensor, view_of(copy));
  return copy;
}

HostTensor convert_floats(const HostTensor& tensor, DType dtype) {
  if (tensor.dtype == dtype) return tensor;
  constexpr int64_t kChunk = 1 << 18;
  HostTensor result = HostTensor::allocate(dtype, tensor.shape);
  const int64_t count = tensor.elements();
  parallel_for((count + kChunk - 1) / kChunk, [&](int64_t chunk) {
    const int64_t end = std::min(count, (chunk + 1) * kChunk);
    for (int64_t i = chunk * kChunk; i < end; ++i) store_float(result, i, load_float(tensor, i));
  });
  return result;
}

}  // namespace ingot::runtime
