// The primitives that take each element of the result from one place in their inputs.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/format.h"
#include "reference/expression.h"
#include "reference/primitives.h"

namespace ingot::reference {

Tensor evaluate(const ir::op::Iota& /*op*/, const Call& call) {
  Tensor result = Tensor::allocate(DType::I64, call.shape);
  std::iota(result.data<int64_t>(), result.data<int64_t>() + result.elements(), int64_t{0});
  return result;
}

Tensor stored(const Tensor& result, const Call& call) {
  if (result.dtype == call.node.dtype) return result;
  if (!call.node.overflow.empty()) {
    constexpr float kRoundsUp = 65520;
    const Tensor values = dense(result, DType::F32);
    const auto overflows = [](float x) { return std::isfinite(x) && std::abs(x) >= kRoundsUp; };
    if (std::any_of(values.data<float>(), values.data<float>() + values.elements(), overflows))
      call.refuse(call.node.overflow);
  }
  return dense(result, call.node.dtype);
}

Tensor evaluate(const ir::Expr& expr, const Call& call) {
  Tensor result = Tensor::allocate(call.node.overflow.empty() ? call.node.dtype : DType::F32, call.shape);
  const Expression expression(expr, call.inputs, call.symbols);
  const Elements out(result);
  for_each_block(result.elements(), 1,
                 [&](int64_t first, int64_t count) { expression.evaluate(first, count, out, first); });
  return stored(result, call);
}

Tensor evaluate(const ir::op::Pointwise& op, const Call& call) { return evaluate(op.expr, call); }

// The graph's rules let through what they cannot disprove, so reshapes, slices and padding are checked here.
Tensor evaluate(const ir::op::Reshape& /*op*/, const Call& call) {
  const Tensor& x = call.inputs[0];
  if (x.elements() != count_elements(call.shape)) {
    call.refuse(formatted("cannot reshape {} to {}", x.shape, call.shape));
  }
  return x.reshaped(call.shape);
}

Tensor evaluate(const ir::op::Permute& op, const Call& call) { return call.inputs[0].permuted(op.order); }

Tensor evaluate(const ir::op::Slice& op, const Call& call) {
  const Tensor& x = call.inputs[0];
  const int64_t start = op.start.evaluate(call.symbols), length = call.shape[op.axis];
  const int64_t last = start + (length - 1) * op.step;
  if (length > 0 && (std::min(start, last) < 0 || std::max(start, last) >= x.shape[op.axis])) {
    call.refuse(formatted("indices {} to {} are outside axis {} of {}", start, last, op.axis, x.shape));
  }
  return x.sliced(op.axis, start, length, op.step);
}

Tensor evaluate(const ir::op::Broadcast& /*op*/, const Call& call) {
  return call.inputs[0].broadcast(call.shape);
}

Tensor evaluate(const ir::op::Pad& op, const Call& call) {
  const Tensor& x = call.inputs[0];
  Tensor result = call.allocate();
  with_lane(x.dtype, [&]<class T>(T) {
    const double value = x.dtype == DType::Bool ? double(op.value != 0) : op.value;
    std::fill_n(result.data<T>(), result.elements(), static_cast<T>(value));
  });
  Tensor inside = result;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int64_t before = op.before[axis].evaluate(call.symbols),
                  after = op.after[axis].evaluate(call.symbols);
    if (before < 0 || after < 0)
      call.refuse(formatted("cannot pad axis {} by {} and {}", axis, before, after));
    inside = inside.sliced(axis, before, x.shape[axis]);
  }
  copy(x, inside);
  return result;
}

Tensor evaluate(const ir::op::Concat& op, const Call& call) {
  Tensor result = Tensor::allocate(call.node.dtype, call.shape);
  int64_t start = 0;
  for (const Tensor& part : call.inputs) {
    copy(part, result.sliced(op.axis, start, part.shape[op.axis]));
    start += part.shape[op.axis];
  }
  return result;
}

int64_t Call::checked_index(int64_t index, int64_t size, bool wrap_negative) const {
  if (index < (wrap_negative ? -size : 0) || index >= size)
    refuse(formatted("index {} is out of range for an axis of size {}", index, size));
  return index < 0 ? index + size : index;
}

Tensor evaluate(const ir::op::Gather& op, const Call& call) {
  const Tensor& data = call.inputs[0];
  const int axes = static_cast<int>(call.inputs.size()) - 1;
  std::vector<int64_t> offsets(call.inputs[1].elements()), indices(offsets.size());
  for (int axis = 0; axis < axes; ++axis) {
    Elements(call.inputs[1 + axis]).read(0, std::ssize(indices), indices.data());
    const int64_t size = data.shape[axis];
    for (size_t i = 0; i < indices.size(); ++i)
      offsets[i] += call.checked_index(indices[i], size, op.wrap_negative) * data.strides[axis];
  }
  const Tensor entry = data.without_leading_axes(axes);
  const Elements entries(entry);
  const int64_t length = entry.elements();
  Tensor result = call.allocate();
  with_lane(data.dtype, [&]<class T>(T) {
    for_each_block(std::ssize(offsets), length, [&](int64_t first, int64_t count) {
      for (int64_t i = first; i < first + count; ++i) {
        entries.read(0, length, result.data<T>() + i * length, offsets[i]);
      }
    });
  });
  return result;
}

Tensor evaluate(const ir::op::Check& op, const Call& call) {
  const std::vector<int64_t> holds = integers_of(call.inputs[0]);
  if (contains(holds, 0)) call.refuse(op.message);
  return call.inputs[0];
}

}  // namespace ingot::reference
