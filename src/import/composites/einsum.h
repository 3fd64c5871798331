#pragma once

#include "import/composites/composites.h"

namespace ingot::importer {

// As NumPy's, with operands contracted from left to right.
Value einsum(std::string_view equation, const std::vector<Value>& operands);

}  // namespace ingot::importer
