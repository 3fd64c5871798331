#include "reference/tensor.h"

#include "base/half.h"
#include "ir/rules.h"
#include "runtime/layout.h"

namespace ingot::reference {
namespace {

// The same elements in the fewest axes, and at least one.
Tensor merge_axes(const Tensor& x) {
  const runtime::CopyAxes axes =
      runtime::copy_axes({nullptr, x.dtype, x.shape, x.strides}, {.shape = x.shape});
  return {x.dtype, axes.sizes, axes.source_strides, x.offset, x.storage};
}

// The strides that view x in another shape: there are some if each new axis lies within one merged axis.
std::optional<Sizes> strides_for(const Tensor& x, const Sizes& shape) {
  if (x.elements() == 0) return dense_strides(shape);
  const Tensor merged = merge_axes(x);
  Sizes strides(shape.size());
  int axis = merged.rank() - 1;
  int64_t covered = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    strides[i] = merged.strides[axis] * covered;
    covered *= shape[i];
    if (merged.shape[axis] % covered != 0) return std::nullopt;
    if (covered == merged.shape[axis] && axis > 0) {
      --axis;
      covered = 1;
    }
  }
  return strides;
}

// Calls body(pointer) with the type that a tensor of lane T stores.
template <class T, class Body>
void with_data(const Tensor& x, const Body& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (x.dtype == DType::F16) return body(x.data<Float16>());
    if (x.dtype == DType::BF16) return body(x.data<BFloat16>());
    if (x.dtype == DType::F8) return body(x.data<Float8>());
    if (x.dtype == DType::Q8) return body(x.data<Fixed8>());
  } else if constexpr (std::is_same_v<T, int64_t>) {
    if (x.dtype == DType::Bool || x.dtype == DType::U8) return body(x.data<uint8_t>());
    if (x.dtype == DType::I8) return body(x.data<int8_t>());
    if (x.dtype == DType::I16) return body(x.data<int16_t>());
    if (x.dtype == DType::I32) return body(x.data<int32_t>());
  }
  body(x.data<T>());
}

// The first two cases are there to be vectorised.
template <class From, class To>
void convert(const From* from, int64_t from_stride, To* to, int64_t to_stride, int64_t count) {
  if (from_stride == 1 && to_stride == 1) {
    std::transform(from, from + count, to, [](From x) { return static_cast<To>(x); });
  } else if (from_stride == 0 && to_stride == 1) {
    std::fill_n(to, count, static_cast<To>(*from));
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = static_cast<To>(from[i * from_stride]);
  }
}

}  // namespace

Tensor Tensor::allocate(DType dtype, const Sizes& shape) { return of(HostTensor::allocate(dtype, shape)); }
Tensor Tensor::of(const HostTensor& host) {
  return {host.dtype, host.shape, dense_strides(host.shape), 0, host.data};
}

bool Tensor::is_dense() const { return merge_axes(*this).strides == Sizes{1}; }

Tensor Tensor::permuted(const std::vector<int>& order) const {
  const auto in_order = [&](const Sizes& all) {
    return transformed(order, [&](int axis) { return all[axis]; });
  };
  return {dtype, in_order(shape), in_order(strides), offset, storage};
}

Tensor Tensor::sliced(int axis, int64_t start, int64_t length, int64_t step) const {
  Tensor view = *this;
  if (length > 0) view.offset += start * strides[axis];
  view.shape[axis] = length;
  view.strides[axis] *= step;
  return view;
}

Tensor Tensor::broadcast(const Sizes& to) const {
  Tensor view = *this;
  view.shape = to;
  for (int i = 0; i < rank(); ++i) {
    if (shape[i] != to[i]) view.strides[i] = 0;
  }
  return view;
}

Tensor Tensor::reshaped(const Sizes& to) const {
  if (const auto viewed = strides_for(*this, to)) return {dtype, to, *viewed, offset, storage};
  return dense(*this, dtype).reshaped(to);
}

Tensor Tensor::without_leading_axes(int count) const {
  return {
      dtype, {shape.begin() + count, shape.end()}, {strides.begin() + count, strides.end()}, offset, storage};
}

DType lane_of(DType dtype) { return is_float(dtype) ? ir::computed_as(dtype) : DType::I64; }

Elements::Elements(const Tensor& tensor) : merged_(merge_axes(tensor)) {}

// Calls body(offset in the tensor, elements done, length) for each stretch of the innermost axis.
template <class Body>
void Elements::for_each_run(int64_t first, int64_t count, const Body& body) const {
  const Sizes &shape = merged_.shape, &strides = merged_.strides;
  for (int64_t done = 0; done < count;) {
    int64_t offset = 0, rest = first + done;
    const int64_t length = std::min(count - done, shape.back() - rest % shape.back());
    for (size_t axis = shape.size() - 1; axis > 0; --axis) {
      offset += rest % shape[axis] * strides[axis];
      rest /= shape[axis];
    }
    body(offset + rest * strides[0], done, length);
    done += length;
  }
}

template <class T>
void Elements::read(int64_t first, int64_t count, T* out, int64_t shift) const {
  with_data<T>(merged_, [&](const auto* data) {
    for_each_run(first, count, [&](int64_t offset, int64_t done, int64_t length) {
      convert(data + shift + offset, merged_.strides.back(), out + done, 1, length);
    });
  });
}

template <class T>
void Elements::write(int64_t first, int64_t count, const T* values) const {
  with_data<T>(merged_, [&](auto* data) {
    for_each_run(first, count, [&](int64_t offset, int64_t done, int64_t length) {
      convert(values + done, 1, data + offset, merged_.strides.back(), length);
    });
  });
}

template void Elements::read(int64_t, int64_t, float*, int64_t) const;
template void Elements::read(int64_t, int64_t, double*, int64_t) const;
template void Elements::read(int64_t, int64_t, int64_t*, int64_t) const;
template void Elements::write(int64_t, int64_t, const float*) const;
template void Elements::write(int64_t, int64_t, const double*) const;
template void Elements::write(int64_t, int64_t, const int64_t*) const;

void copy(const Tensor& from, const Tensor& to) {
  const Elements source(from), destination(to);
  with_lane(from.dtype, [&]<class T>(T) {
    for_each_block(from.elements(), 1, [&](int64_t first, int64_t count) {
      std::vector<T> values(count);
      source.read(first, count, values.data());
      destination.write(first, count, values.data());
    });
  });
}

Tensor dense(const Tensor& x, DType dtype) {
  if (x.dtype == dtype && x.is_dense()) return x;
  Tensor result = Tensor::allocate(dtype, x.shape);
  copy(x, result);
  return result;
}

}  // namespace ingot::reference
