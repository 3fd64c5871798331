// Cuts a range of dynamic sizes into parts that get a kernel each.
#pragma once

#include "codegen/steps/problem.h"

namespace ingot::codegen {

// Values for every symbol of `sizes` that bring `measure` close to `limit`, and not over it.
std::optional<SymbolValues> sample_up_to(const Size& measure, int64_t limit, const Shape& sizes,
                                         const SymbolValues& fixed = {});
// Each variant gets its condition and a sample, with values for every symbol of `sizes`: the example, or else
// sizes near the top of its range. The symbols in `fixed` keep their values.
Variants split_range(const Size& measure, const Cuts& cuts, const Shape& sizes,
                     const SymbolValues& fixed = {});
// A sample may break the model's guards, and a size may then divide by zero. Nothing holds there.
bool holds_at(const Condition& condition, const SymbolValues& sample);

}  // namespace ingot::codegen
