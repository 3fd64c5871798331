#pragma once

#include <type_traits>

#include "ir/graph.h"

namespace ingot::ir {

// Calls visit(name, field) for each attribute of a primitive, const or not, and for those of its window or
// band.
template <class Primitive, class Visit>
void for_each_attribute(Primitive& op, const Visit& visit) {
  if constexpr (requires { op.attributes(); }) {
    std::string_view names = Primitive::kNames;
    const auto next = [&](auto& field) {
      const std::string_view name = names.substr(0, names.find(','));
      names.remove_prefix(std::min(name.size() + 2, names.size()));
      if constexpr (requires { field.attributes(); }) {
        for_each_attribute(field, visit);
      } else {
        visit(name, field);
      }
    };
    std::apply([&](auto&... fields) { (next(fields), ...); }, op.attributes());
  }
}

// Sizes appear in a node's shape, in its attributes and in its expressions' scalars. The node is const or
// not.
template <class AnyNode, class Visit>
void for_each_size(AnyNode& node, const Visit& visit) {
  const auto in_attribute = [&]<class T>(std::string_view /*name*/, T& value) {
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
