// What the two fusions share in which a matmul stores statistics for a norm.
#pragma once

#include "codegen/families/matmul/sm90.h"
#include "codegen/steps/step.h"

namespace ingot::codegen {

// The step that writes exactly this [rows, columns] view, if its kernel can store moments; else null.
Step* moments_writer(Program& program, const Uses& uses, const View& matrix);
// Has a step of Hopper matmuls compute the edited product, where it has at most so many rows.
void edit_product(Step& step, int64_t most_rows, const std::function<void(Product&)>& edit);

}  // namespace ingot::codegen
