// Strides, and copies between host tensors.
#pragma once

#include "ingot/view.h"

namespace ingot::runtime {

int64_t count_elements(const std::vector<int64_t>& shape);
// `order` lists the axes from outermost to innermost; empty means row-major.
std::vector<int64_t> dense_strides(const std::vector<int64_t>& shape, const std::vector<int>& order = {});
bool is_dense(const TensorView& tensor, const std::vector<int>& order = {});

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
