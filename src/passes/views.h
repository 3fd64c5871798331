// Views in canonical form: broadcasts outermost, then permutations, and reshapes under them where possible.
// Patterns then need to know one spelling only.
#pragma once

#include <optional>

#include "ir/build.h"

namespace ingot::passes {

// The view that `view` takes of its input, taken of `x` instead.
ir::Value apply_view(const ir::Node& view, const ir::Value& x);
ir::Value permuted(const ir::Value& x, const std::vector<int>& order);
ir::Value reshaped(const ir::Value& x, const Shape& shape);

inline bool only_reorders(const ir::Value& x) { return x->is<ir::op::Reshape>() || x->is<ir::op::Permute>(); }

inline ir::Value integer(const Size& value) { return ir::full({}, value, DType::I64); }

const ir::Value& without_broadcast(const ir::Value& x);
// The scalar that fills `x`, if one does.
const ir::Instruction* filling_of(const ir::Value& x);
// The axis whose coordinate every element of `x` equals, if there is one.
std::optional<int> coordinate_axis(const ir::Value& x);
// If `x` is a single binary function of `operand` and a constant that varies along the last axis alone, that
// constant as a vector. Otherwise null.
ir::Value channel_constant(const ir::Value& x, ir::Fn fn, const ir::Value& operand);

}  // namespace ingot::passes
