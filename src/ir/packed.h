// Builds the primitive Dequantize, with its operands laid out as the kernels load them.
#pragma once

#include "ir/graph.h"

namespace ingot::ir {

// Whether the primitive takes rows of this length, in such groups.
bool suits_dequantize(int64_t depth, int64_t group);
// `levels` is [n, k], and the others are [n, groups]. With zero points, they and the levels are integers from
// 0 to 15. Without, the levels are F8 or Q8.
Value pack_weights(const op::Dequantize& op, const Value& levels, const Value& scales,
                   const Value& zero_points, DType dtype);

}  // namespace ingot::ir
