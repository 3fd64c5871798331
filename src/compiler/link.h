// Makes one model of entry points that were compiled apart.
#pragma once

#include "compiler/compile.h"

namespace ingot::compiler {

// Gives every graph the weights of all, in one order. Those of one name must be the same, as must state.
void share_declarations(std::vector<Entry>& entries);
// Has the first plan prepare the weights of all, each once, and gives each state one place. The plans' faults
// must each extend those of the plan before.
void link(std::vector<plan::Plan>& plans);

}  // namespace ingot::compiler
