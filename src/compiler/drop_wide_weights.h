// Rounds weights when compiling, so that a file holds their narrow form alone.
#pragma once

#include "compiler/compile.h"

namespace ingot::compiler {

// Of optimised entries that share their declarations. The weights that a narrow tensor is rounded from go,
// and what is computed from those alone takes their place, as fixed weights. The first entry's metadata gets
// the names that went.
void drop_wide_weights(std::vector<Entry>& entries);

}  // namespace ingot::compiler
