// Copies between host tensors.
#pragma once

#include "base/types.h"
#include "ingot/view.h"

namespace ingot::runtime {

bool is_dense(const TensorView& tensor, const std::vector<int>& order = {});  // as in dense_strides

// A copy between two layouts of one shape, over as few axes as describe it, in the destination's order.
struct CopyAxes {
  std::vector<int64_t> sizes, source_strides, destination_strides;
};
CopyAxes copy_axes(const TensorView& from, const TensorView& to);

// Both are on the host, and agree in type and shape.
void copy_on_host(const TensorView& from, const TensorView& to);
HostTensor to_host_tensor(const TensorView& tensor);
// Between floating-point types, rounding to nearest even.
HostTensor convert_floats(const HostTensor& tensor, DType dtype);

}  // namespace ingot::runtime
