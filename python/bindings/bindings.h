#pragma once

#include <nanobind/nanobind.h>

#include "ingot/tensor.h"

namespace ingot::python {

// Copies any host tensor that speaks DLPack or the buffer protocol, whatever its strides. With `borrows`,
// dense memory is shared instead.
HostTensor to_host_tensor(nanobind::handle tensor, bool borrows = false);

void bind_cost_model(nanobind::module_& core);
void bind_dictionaries(nanobind::module_& core);
void bind_glance(nanobind::module_& core);
void bind_graph(nanobind::module_& core);
void bind_tensor(nanobind::module_& core);
void bind_torch_tensor(nanobind::module_& core);
void bind_repeated_call(nanobind::module_& core);
void bind_parameters(nanobind::module_& core);
void bind_model(nanobind::module_& core);
void bind_joining(nanobind::module_& core);
void bind_probe(nanobind::module_& core);
void bind_plan(nanobind::module_& core);

}  // namespace ingot::python
