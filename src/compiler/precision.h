// What the options about types ask of the passes.
#pragma once

#include "compiler/compile.h"
#include "passes/passes.h"

namespace ingot::compiler {

// Refuses options that contradict each other, or that the target lacks the instructions for.
void check_types(const Options& options);

std::optional<passes::Precision> conversion_of(const Options& options, const ir::Graph& graph);
std::optional<passes::Quantization> quantization_of(const Options& options, const ir::Graph& graph);

}  // namespace ingot::compiler
