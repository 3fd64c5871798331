// PyTorch's operators.
#pragma once

#include "import/operation.h"

namespace ingot::importer {

// Names are as PyTorch prints them: "aten.add.Tensor", "aten.relu.default".
bool supports_aten(std::string_view name);
std::vector<std::string> aten_names();
// An in-place operator gives a new value; the caller makes sure that nothing reads the old one afterwards.
// A result that Ingot does not compute, such as a norm's statistics, is none.
Argument import_aten(ir::Graph& graph, const Operation& operation);

}  // namespace ingot::importer
