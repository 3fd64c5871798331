// The roundings of attention in 8 bits, as ir::op::Attention::Rounding defines them. The operands are dense
// fp32, as [batch, heads, rows, size], and are left as they were.
#pragma once

#include <span>

#include "reference/tensor.h"

namespace ingot::reference {

Tensor rounded_queries(const Tensor& q);
Tensor rounded_keys(const Tensor& k);
Tensor rounded_values(const Tensor& v);
void round_weights(std::span<float> of_query);

}  // namespace ingot::reference
