// How a scale goes into the weights of a linear layer.
#pragma once

#include "ir/graph.h"

namespace ingot::passes {

// A weight as `relative * unit`. Scaled weights could leave the range of fp16, so there each row gets a unit
// of its own, in which its largest element is 4096.
struct InUnits {
  ir::Value relative, unit;  // `unit` is an fp32 vector, or null

  ir::Value restored(const ir::Value& product) const;  // of a product with `relative`, in fp32
};

// `scale` is the fp32 vector that the weight's columns will be multiplied by, or null for factors of at
// most 8.
InUnits in_units(const ir::Value& weight, const ir::Value& scale);

// matmul(x * scale + shift, weight) + bias in fp32, with the constants folded. Each of the three may be null.
ir::Value folded_linear(const ir::Value& x, const ir::Value& scale, const ir::Value& shift,
                        const ir::Value& weight, ir::Value bias);

// Whether it is a convolution that multiplies each pixel by one constant matrix.
bool is_linear_convolution(const ir::Node& node);
// The weight of such a convolution or of a linear layer, as [results, inputs].
ir::Value matrix_of(const ir::Node& layer);

}  // namespace ingot::passes
