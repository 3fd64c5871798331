#include "passes/norm_folding.h"

#include <algorithm>

namespace ingot::passes {

bool is_foldable_norm(const ir::Node& node) {
  using Kind = ir::op::Normalize::Kind;
  constexpr int64_t kWidest = 8192;  // the merge is unrolled
  const auto* norm = node.as<ir::op::Normalize>();
  return norm != nullptr && (norm->kind == Kind::Standard || norm->kind == Kind::Rms) && !node.is_constant &&
         is_half(node.inputs[0]->dtype) && norm->axes == std::vector{node.rank() - 1} &&
         node.shape.back().is_constant() && divisible(node.shape.back(), kNormPartWidth) &&
         node.shape.back().max() <= kWidest;
}

// Where k can be 0, another kernel takes its place.
bool can_store_moments(const ir::Node& node) {
  if (node.is_constant) return false;
  if (const auto* convolution = node.as<ir::op::Convolution>())
    return convolution->groups == 1 && (node.inputs[0]->shape[1] * node.inputs[0]->shape[2]).min() > 0;
  return node.is<ir::op::MatMul>() && node.rank() == 2 && node.inputs[0]->shape[1].min() > 0;
}

bool is_linear(const ir::Node& node) {
  return node.is<ir::op::MatMul>() && node.rank() == 2 && !node.is_constant && node.inputs[1]->is_constant;
}

int64_t most_folded_rows(int64_t columns) {
  constexpr int64_t kMostRows = 1024, kMostResults = 3 << 20;
  return std::min(kMostRows, kMostResults / std::max<int64_t>(columns, 1));
}

}  // namespace ingot::passes
