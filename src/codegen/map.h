// Kernels in which each thread makes one vector of results: kernels/map.cuh.
#pragma once

#include "codegen/epilogue.h"

namespace ingot::codegen {

// The lanes of such a kernel, where no vector may straddle a multiple of `unit` elements.
int map_lanes(const Finish& finish, const Size& unit);
// Completes it. `value` is the body of `value(i)`, which returns `lanes` elements.
Variants finish_map(Writer& writer, const std::string& name, const std::string& header, const Finish& finish,
                    int lanes, const Names& value);

// The members that kernels/window.cuh needs, for a window of `taps` that turns `input` into `output`.
// `constants` go into the Window struct too.
void render_window(Writer& writer, const ir::Window& window, std::array<int64_t, 2> taps, const Shape& input,
                   const Shape& output, const std::string& constants = "");

}  // namespace ingot::codegen
