// What each primitive means. Views aside, a result may have its lane's type: the caller runs the epilogue on
// it and rounds.
#pragma once

#include "ir/graph.h"
#include "reference/tensor.h"

namespace ingot::reference {

// One node in one run.
struct Call {
  const ir::Node& node;
  std::vector<Tensor> inputs;
  Sizes shape;  // of the result
  const SymbolValues& symbols;
  bool is_in_place = false;  // it may change its first input

  Tensor allocate() const { return Tensor::allocate(lane_of(inputs.at(0).dtype), shape); }
  // An Input error that names the layer.
  [[noreturn]] void refuse(const std::string& reason) const;
  int64_t checked_index(int64_t index, int64_t size, bool wrap_negative) const;
};

// elementwise.cpp
Tensor evaluate(const ir::op::Iota& op, const Call& call);
Tensor evaluate(const ir::op::Pointwise& op, const Call& call);
Tensor evaluate(const ir::op::Reshape& op, const Call& call);
Tensor evaluate(const ir::op::Permute& op, const Call& call);
Tensor evaluate(const ir::op::Slice& op, const Call& call);
Tensor evaluate(const ir::op::Broadcast& op, const Call& call);
Tensor evaluate(const ir::op::Pad& op, const Call& call);
Tensor evaluate(const ir::op::Concat& op, const Call& call);
Tensor evaluate(const ir::op::Gather& op, const Call& call);
Tensor evaluate(const ir::op::Check& op, const Call& call);
// In the node's type. It reports an overflow, if the node asks for that.
Tensor stored(const Tensor& result, const Call& call);
// `expr` over the call's inputs, stored in the node's type.
Tensor evaluate(const ir::Expr& expr, const Call& call);

// indexed.cpp
Tensor evaluate(const ir::op::Blend& op, const Call& call);
Tensor evaluate(const ir::op::Scatter& op, const Call& call);
Tensor evaluate(const ir::op::Overwrite& op, const Call& call);

// detection.cpp
Tensor evaluate(const ir::op::Suppress& op, const Call& call);
Tensor evaluate(const ir::op::RoiAlign& op, const Call& call);

// rows.cpp
Tensor evaluate(const ir::op::Sort& op, const Call& call);
Tensor evaluate(const ir::op::Reduce& op, const Call& call);
Tensor evaluate(const ir::op::Scan& op, const Call& call);
Tensor evaluate(const ir::op::Normalize& op, const Call& call);

// gemm.cpp
Tensor evaluate(const ir::op::Dequantize& op, const Call& call);
Tensor evaluate(const ir::op::MatMul& op, const Call& call);

// attention.cpp
Tensor evaluate(const ir::op::Attention& op, const Call& call);

// sequences.cpp
Tensor evaluate(const ir::op::Search& op, const Call& call);
Tensor evaluate(const ir::op::CheckOffsets& op, const Call& call);
Tensor evaluate(const ir::op::ReduceSequences& op, const Call& call);

// windows.cpp
Tensor evaluate(const ir::op::Convolution& op, const Call& call);
Tensor evaluate(const ir::op::Pool& op, const Call& call);

}  // namespace ingot::reference
