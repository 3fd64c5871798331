#pragma once

#include <type_traits>

#include "ir/graph.h"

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
  } else if constexpr (std::is_same_v<T, op::Blend>) {
    visit("tap_axes", op.tap_axes);
  } else if constexpr (std::is_same_v<T, op::Sort>) {
    visit("descending", op.descending);
    visit("count", op.count);
  } else if constexpr (std::is_same_v<T, op::Suppress>) {
    visit("threshold", op.threshold);
  } else if constexpr (std::is_same_v<T, op::RoiAlign>) {
    visit("size", op.size);
    visit("scales", op.scales);
    visit("samples", op.samples);
    visit("aligned", op.aligned);
  } else if constexpr (std::is_same_v<T, op::Check>) {
    visit("message", op.message);
  } else if constexpr (std::is_same_v<T, op::Custom>) {
    visit("code", op.code);
    visit("blocks", op.blocks);
    visit("threads", op.threads);
    visit("shared_bytes", op.shared_bytes);
  } else if constexpr (std::is_same_v<T, op::Normalize>) {
    visit("epsilon", op.epsilon);
  } else if constexpr (std::is_same_v<T, op::Convolution>) {
    visit("groups", op.groups);
    visit("half_last_row", op.half_last_row);
    visit("spare_last_column", op.spare_last_column);
    visit("depth", op.depth);
  } else if constexpr (std::is_same_v<T, op::Pool>) {
    visit("size", op.size);
  } else if constexpr (std::is_same_v<T, op::Attention>) {
    visit("scale", op.scale);
    visit("before", op.band.before);
    visit("after", op.band.after);
    visit("from_end", op.band.from_end);
    visit("longest", op.longest);
    visit("block_size", op.block_size);
    visit("score", op.score);
    visit("zeroed", op.zeroed);
  } else if constexpr (std::is_same_v<T, op::CheckOffsets>) {
    visit("rows", op.rows);
    visit("longest", op.longest);
  }

  if constexpr (requires { op.window; }) {
    visit("stride", op.window.stride);
    visit("dilation", op.window.dilation);
    visit("pad_before", op.window.pad_before);
    visit("pad_after", op.window.pad_after);
  }
}

// Sizes appear in a node's shape, in its attributes and in its expressions' scalars. The node is const or
// not.
template <class AnyNode, class Visit>
void for_each_size(AnyNode& node, const Visit& visit) {
  const auto in_attribute = [&]<class T>(const char* /*name*/, T& value) {
    if constexpr (std::is_same_v<const T, const Size>) {
      visit(value);
    } else if constexpr (std::is_same_v<const T, const Shape>) {
      for (auto& size : value) visit(size);
    } else if constexpr (std::is_same_v<const T, const Expr>) {
      for (auto& instruction : value.instructions) {
        if (auto* size = std::get_if<Size>(&instruction.scalar)) visit(*size);
      }
    }
  };
  in_attribute("shape", node.shape);
  std::visit([&](auto& op) { for_each_attribute(op, in_attribute); }, node.op);
  in_attribute("epilogue", node.epilogue.expr);
}

}  // namespace ingot::ir
