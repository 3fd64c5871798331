// Kernels in which each thread makes one vector of results: kernels/map/map.cuh.
#pragma once

#include "codegen/families/families.h"
#include "codegen/render/epilogue.h"

namespace ingot::codegen {

constexpr Family kMap{"map/map.cuh", "map", false, Grouping::Light, 32};

// The lanes of such a kernel, where no vector may straddle a multiple of `unit` elements.
int map_lanes(const Epilogue& epilogue, const Size& unit);
// `value` renders the body of `value(i)`, which reads `inputs` and returns `lanes` elements.
Variants lower_map(const Family& family, std::string name, Footprint inputs, const Epilogue& epilogue,
                   int lanes, std::function<Names(Writer&)> value);
// Empty unless the pointwise chain transposes an operand.
Variants lower_transpose(const std::string& name, const Epilogue& epilogue);

}  // namespace ingot::codegen
