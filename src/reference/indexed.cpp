// The primitives that combine the elements that indices pick.
#include "reference/primitives.h"
#include "reference/scalar.h"

namespace ingot::reference {
namespace {

template <class T>
void blend(const Call& call, const Tensor& result) {
  const Tensor& data = call.inputs[0];
  const int axes = static_cast<int>(call.inputs.size()) - 2;
  const Tensor entry = data.without_leading_axes(axes);
  const int64_t length = entry.elements(), count = result.elements() / length,
                taps = call.inputs[1].elements() / count;
  const Elements entries(entry), all_weights(call.inputs[1]);
  const std::vector<Elements> all_indices(call.inputs.begin() + 2, call.inputs.end());
  for_each_block(count, length * taps, [&](int64_t first, int64_t rows) {
    std::vector<T> weights(rows * taps), values(length);
    all_weights.read(first * taps, rows * taps, weights.data());
    std::vector<std::vector<int64_t>> indices(axes, std::vector<int64_t>(weights.size()));
    for (int axis = 0; axis < axes; ++axis)
      all_indices[axis].read(first * taps, rows * taps, indices[axis].data());
    T* sums = result.data<T>() + first * length;
    std::fill_n(sums, rows * length, T{0});
    for (int64_t tap = 0; tap < rows * taps; ++tap) {
      int64_t offset = 0;
      int axis = 0;
      for (; axis < axes && indices[axis][tap] >= 0 && indices[axis][tap] < data.shape[axis]; ++axis)
        offset += indices[axis][tap] * data.strides[axis];
      if (axis < axes) continue;
      entries.read(0, length, values.data(), offset);
      T* sum = sums + tap / taps * length;
      for (int64_t i = 0; i < length; ++i) sum[i] += weights[tap] * values[i];
    }
  });
}

std::vector<int64_t> checked_rows(const ir::op::Scatter& op, const Call& call) {
  std::vector<int64_t> rows(call.inputs[2].elements());
  for (size_t axis = 0; axis < op.sides.size(); ++axis) {
    const int64_t size = op.sides[axis].evaluate(call.symbols);
    const std::vector<int64_t> indices = integers_of(call.inputs[2 + axis]);
    for (size_t i = 0; i < rows.size(); ++i)
      rows[i] = rows[i] * size + call.checked_index(indices[i], size, op.wrap_negative);
  }
  return rows;
}

}  // namespace

Tensor evaluate(const ir::op::Blend& /*op*/, const Call& call) {
  Tensor result = call.allocate();
  if (result.elements() == 0) return result;
  result.dtype == DType::F64 ? blend<double>(call, result) : blend<float>(call, result);
  return result;
}

Tensor evaluate(const ir::op::Scatter& op, const Call& call) {
  Tensor result = call.allocate();
  if (result.elements() == 0) return result;
  copy(call.inputs[0], result);
  const bool is_sorted = op.sides.empty();
  const std::vector<int64_t> rows = is_sorted ? integers_of(call.inputs[2]) : checked_rows(op, call),
                             order = integers_of(call.inputs.back());
  const int64_t count = call.inputs[1].shape[1], height = call.shape[1], width = call.shape[2];
  const Elements updates(call.inputs[1]);
  with_lane(result.dtype, [&]<class T>(T) {
    std::vector<T> update(width);
    for (int64_t i = 0; i < std::ssize(rows); ++i) {
      if (rows[i] < 0 || rows[i] >= height) continue;
      const int64_t batch = i / count;
      updates.read((is_sorted ? batch * count + order[i] : i) * width, width, update.data());
      T* row = result.data<T>() + (batch * height + rows[i]) * width;
      for (int64_t j = 0; j < width; ++j) row[j] = scalar::merge(op.kind, row[j], update[j]);
    }
  });
  return result;
}

Tensor evaluate(const ir::op::Overwrite& op, const Call& call) {
  std::vector<int64_t> indices = integers_of(call.inputs[2]);
  for (int64_t& index : indices) index = call.checked_index(index, call.shape[op.axis], op.wrap_negative);
  Tensor result = call.is_in_place ? call.inputs[0] : Tensor::allocate(call.node.dtype, call.shape);
  if (!call.is_in_place) copy(call.inputs[0], result);
  for (int64_t i = 0; i < std::ssize(indices); ++i)
    copy(call.inputs[1].sliced(op.axis, i, 1), result.sliced(op.axis, indices[i], 1));
  return result;
}

}  // namespace ingot::reference
