// Copies between callers' tensors, wherever and however they lie, and the dense ports in the arena.
#pragma once

#include "ingot/view.h"
#include "runtime/executor.h"
#include "runtime/loaded_plan.h"

namespace ingot::runtime {

// Its size if kernels can use it where it is, which needs it dense, aligned and on the device. Otherwise 0.
int64_t usable_bytes(const LoadedPlan& loaded, const TensorView& tensor, const plan::Port& port);
// Whether one of the call's tensors may overlap another of them.
bool shares_memory(const Call& call, const TensorView& tensor);

// Both skip the tensors that are lent.
void copy_inputs(const LoadedPlan& loaded, const Call& call, const gpu::Bindings& bindings);
void copy_outputs(const LoadedPlan& loaded, const Call& call, const gpu::Bindings& bindings);

}  // namespace ingot::runtime
