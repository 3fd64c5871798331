// Copies between callers' tensors, wherever and however they lie, and the dense ports in the arena.
#pragma once

#include "ingot/view.h"
#include "runtime/executor.h"
#include "runtime/program.h"

namespace ingot::runtime {

// Binds the tensors that kernels can use where they are: dense, aligned and on the device. An output must
// also share no memory with another tensor.
void lend_tensors(const Program& program, const Call& call, gpu::Bindings& bindings);

void copy_in(const Program& program, const TensorView& tensor, const plan::Port& port, gpu::Address address,
             gpu::Stream stream);
void copy_out(const Program& program, const TensorView& tensor, const plan::Port& port, gpu::Address address,
              gpu::Stream stream);

}  // namespace ingot::runtime
