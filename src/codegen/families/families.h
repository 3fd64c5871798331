// A folder for each family of kernels. Each turns one node, and the views of its operands, into problems.
#pragma once

#include "codegen/render/writer.h"
#include "ir/graph.h"

namespace ingot::codegen {

// What lowering knows of a node, and can do for it. It lives only while that node is lowered.
struct NodeContext {
  Machine machine;
  ir::Value node;
  std::vector<View> inputs;
  Epilogue epilogue;
  // Emits a copy of a view into a fresh buffer with the given layout.
  std::function<View(const View&, const Layout&)> copy;
  // Registers an error of the run, and returns the code that the kernel reports it by.
  std::function<int(const std::string&)> fault;
  // For a kernel in two steps: a fresh buffer, and the first step, which writes it.
  std::function<View(DType, const Layout&)> allocate;
  std::function<void(Variants, const View&)> emit;
};

Variants lower_pointwise(const Epilogue& epilogue);
Variants lower_op(const ir::op::Attention& op, const NodeContext& context);
Variants lower_op(const ir::op::Blend& op, const NodeContext& context);
Variants lower_op(const ir::op::Check& op, const NodeContext& context);
Variants lower_op(const ir::op::CheckOffsets& op, const NodeContext& context);
Variants lower_op(const ir::op::Convolution& op, const NodeContext& context);
Variants lower_op(const ir::op::Custom& op, const NodeContext& context);
Variants lower_op(const ir::op::Gather& op, const NodeContext& context);
Variants lower_op(const ir::op::MatMul& op, const NodeContext& context);
Variants lower_op(const ir::op::Normalize& op, const NodeContext& context);
Variants lower_op(const ir::op::Pad& op, const NodeContext& context);
Variants lower_op(const ir::op::Pool& op, const NodeContext& context);
Variants lower_op(const ir::op::Reduce& op, const NodeContext& context);
Variants lower_op(const ir::op::ReduceSequences& op, const NodeContext& context);
Variants lower_op(const ir::op::RoiAlign& op, const NodeContext& context);
Variants lower_op(const ir::op::Scan& op, const NodeContext& context);
Variants lower_op(const ir::op::Scatter& op, const NodeContext& context);
Variants lower_op(const ir::op::Search& op, const NodeContext& context);
Variants lower_op(const ir::op::Sort& op, const NodeContext& context);
Variants lower_op(const ir::op::Suppress& op, const NodeContext& context);

// Whether attention's fast kernel could write its result there.
bool attention_can_write(const View& result);

// A problem with one candidate. `members` renders its Config and Problem, and must own all that it uses.
Variants untuned(const Family& family, std::string name, Footprint footprint, Resources resources,
                 std::function<void(Writer&)> members);
// The tiled kernels cannot run over an empty axis. Where `size` can be 0 while the result has elements,
// `plain` serves.
Variants unless_empty(const Size& size, const View& result, Variants fast,
                      const std::function<Variants()>& plain);
// The view itself if TMA can describe it, else a copy with padded rows.
View tma_operand(const View& view, const NodeContext& context);
int power_of_two(int64_t least, int most);

}  // namespace ingot::codegen
