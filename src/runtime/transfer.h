// Copies between callers' tensors, wherever and however they lie, and the dense ports in the arena.
#pragma once

#include "ingot/view.h"
#include "runtime/program.h"

namespace ingot::runtime {

void copy_in(const Program& program, const TensorView& tensor, const plan::Port& port, gpu::Address address,
             gpu::Stream stream);
void copy_out(const Program& program, const TensorView& tensor, const plan::Port& port, gpu::Address address,
              gpu::Stream stream);

}  // namespace ingot::runtime
