// Enough arithmetic at compile time to see through the ways that models write masks.
#pragma once

#include <optional>

#include "ir/expr.h"

namespace ingot::passes {

using Known = std::optional<double>;

// The value of an Fn::Scalar, unless it is a dynamic size.
Known scalar_of(const ir::Instruction& instruction);

// The instruction's value, if what is known of its arguments settles it exactly.
Known fold(const ir::Instruction& instruction, const std::vector<Known>& arguments);

// Whether the result jumps as an argument passes a whole number, or a multiple of the other.
bool jumps(const ir::Instruction& instruction);

}  // namespace ingot::passes
