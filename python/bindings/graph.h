#pragma once

#include <nanobind/nanobind.h>

#include "ingot/graph.h"

namespace ingot::python {

nanobind::object to_python(const Size& size);  // an int if it is constant
void bind_import(nanobind::module_& module);

}  // namespace ingot::python
