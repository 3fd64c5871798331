#pragma once

#include <type_traits>

#include "ir/ops.h"

namespace ingot::ir {

// Calls visit(name, field) for each attribute of a primitive, const or not. Stored files use these names.
template <class Primitive, class Visit>
void for_each_attribute(Primitive& op, const Visit& visit) {
  if constexpr (requires { op.name; }) visit("name", op.name);
  if constexpr (requires { op.kind; }) visit("kind", op.kind);
  if constexpr (requires { op.expr; }) visit("expr", op.expr);
  if constexpr (requires { op.order; }) visit("order", op.order);
  if constexpr (requires { op.axis; }) visit("axis", op.axis);
  if constexpr (requires { op.axes; }) visit("axes", op.axes);

  using T = std::remove_const_t<Primitive>;
  if constexpr (std::is_same_v<T, op::Slice>) {
    visit("start", op.start);
    visit("step", op.step);
  } else if constexpr (std::is_same_v<T, op::Pad>) {
    visit("before", op.before);
    visit("after", op.after);
    visit("value", op.value);
  } else if constexpr (std::is_same_v<T, op::Gather>) {
    visit("wrap_negative", op.wrap_negative);
  } else if constexpr (std::is_same_v<T, op::Normalize>) {
    visit("epsilon", op.epsilon);
  } else if constexpr (std::is_same_v<T, op::Convolution>) {
    visit("groups", op.groups);
  } else if constexpr (std::is_same_v<T, op::Pool>) {
    visit("size", op.size);
  } else if constexpr (std::is_same_v<T, op::Attention>) {
    visit("scale", op.scale);
    visit("causal", op.causal);
    visit("bias", op.bias);
  }

  if constexpr (requires { op.window; }) {
    visit("stride", op.window.stride);
    visit("dilation", op.window.dilation);
    visit("pad_before", op.window.pad_before);
    visit("pad_after", op.window.pad_after);
  }
}

}  // namespace ingot::ir
