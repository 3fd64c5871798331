// Kernels that work along some axes, with the tensor seen as [rows, length]: kernels/reduce/reduce.cuh.
#pragma once

#include "codegen/families/families.h"

namespace ingot::codegen {

// The epilogue's views have one axis.
Variants lower_reduce(const Machine& machine, ir::Reduction kind, const View& input,
                      const Epilogue& epilogue);
// `lanes`, `rows()`, `length()` and `input(row, at)`.
void render_rows(Writer& writer, const View& input, int lanes);

}  // namespace ingot::codegen
