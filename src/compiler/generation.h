// The entry points that generating needs besides a model's own: see docs/file-format.md.
#pragma once

#include "compiler/compile.h"

namespace ingot::compiler {

// Adds those that choose a token from the logits of "decode", and one that reorders its state for beams.
void add_generation_entries(std::vector<Entry>& entries);

}  // namespace ingot::compiler
