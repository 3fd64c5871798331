// Views as TMA sees them: contiguous rows that start at multiples of 16 bytes, and up to two more axes. The
// kernels on cp.async ask the same of their operands.
#pragma once

#include "base/types.h"
#include "codegen/render/writer.h"

namespace ingot::codegen {

inline int row_alignment(DType dtype) { return 128 / bits_of(dtype); }

// The view's last two axes are its rows and columns; the others select a matrix, and may repeat one.
bool tma_can_describe(const View& view);

// Adds the map `name`, and `name_at(x, y, matrix...)`, which gives its coordinates.
void render_tensor_map(Writer& writer, const std::string& name, const View& view, int box_columns,
                       int box_rows, bool is_written = false);

// An axis of at most one mode, as a map's stride. Nothing is read along an axis of size 1, so any
// stride does.
Size stride_bytes(DType dtype, const Axis& axis);
// Where a map of the view starts.
inline plan::Pointer base_of(const View& view) {
  return {view.buffer, bytes_for(view.dtype, view.layout.offset)};
}

}  // namespace ingot::codegen
