// Kernels that slide a window over images: kernels/window/.
#pragma once

#include "codegen/families/map/map.h"

namespace ingot::codegen {

constexpr Family kWindow{"window/window.cuh", "map", false, Grouping::Light, 64};

// What fusions need to know of a pooling. Its problems derive from this too.
struct Pooling {
  ir::op::Pool op;
  View input;
  Epilogue epilogue;
};

// The members that kernels/window/window.cuh needs, for a window of `taps` that turns `input` into `output`.
// `constants` go into the Window struct too.
void render_window(Writer& writer, const ir::Window& window, std::array<int64_t, 2> taps, const Shape& input,
                   const Shape& output, const std::string& constants = "");
// A convolution's reads of `input` and `filter`, and its operations.
Footprint convolution_footprint(const ir::Node& node, const View& input, const View& filter, Rate rate);
bool has_ascending_strides(const View& view);
// The view itself if cp.async can take its last axis by 16 bytes, else a dense copy.
View in_chunks(const View& view, const NodeContext& context);

// Empty unless the groups have only a few channels or filters, and the window is not too wide.
Variants lower_small_groups(const ir::op::Convolution& op, const NodeContext& context);
// Empty unless the result is large and its windows overlap.
Variants lower_overlapping_pool(const ir::op::Pool& op, const NodeContext& context);
// Empty unless the groups are too narrow for the matmul's tiles, and suit mma.
Variants lower_narrow_groups(const ir::op::Convolution& op, const NodeContext& context);

}  // namespace ingot::codegen
