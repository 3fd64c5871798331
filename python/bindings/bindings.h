// Every file sees the same type casters, since nanobind converts a type differently without its own.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "base/lists.h"
#include "ingot/graph.h"
#include "ingot/tensor.h"

namespace ingot::python {

namespace nb = nanobind;
using namespace nb::literals;

// Copies any host tensor that speaks DLPack or the buffer protocol, whatever its strides. With `borrows`,
// dense memory is shared instead.
HostTensor to_host_tensor(nb::handle tensor, bool borrows = false);

void bind_cost_model(nb::module_& core);
void bind_dictionaries(nb::module_& core);
void bind_glance(nb::module_& core);
void bind_graph(nb::module_& core);
void bind_import(nb::module_& module);
void bind_threads(nb::module_& core);
void bind_tensor(nb::module_& core);
void bind_torch_tensor(nb::module_& core);
void bind_repeated_call(nb::module_& core);
void bind_parameters(nb::module_& core);
void bind_model(nb::module_& core);
void bind_probe(nb::module_& core);
void bind_plan(nb::module_& core);

}  // namespace ingot::python
