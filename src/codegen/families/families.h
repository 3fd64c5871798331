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
Variants lower_copy(const View& from, const View& to);
// A concatenation as a view whose reader picks the part that has each element.
View inline_concatenation(const std::vector<View>& parts, int axis, const Shape& shape);
Variants lower_op(const ir::op::Attention& op, const NodeContext& context);
Variants lower_op(const ir::op::Blend& op, const NodeContext& context);
Variants lower_op(const ir::op::Check& op, const NodeContext& context);
Variants lower_op(const ir::op::CheckOffsets& op, const NodeContext& context);
Variants lower_op(const ir::op::Convolution& op, const NodeContext& context);
Variants lower_op(const ir::op::Custom& op, const NodeContext& context);
Variants lower_op(const ir::op::Dequantize& op, const NodeContext& context);
Variants lower_op(const ir::op::Gather& op, const NodeContext& context);
Variants lower_op(const ir::op::MatMul& op, const NodeContext& context);
Variants lower_op(const ir::op::Normalize& op, const NodeContext& context);
// The result must hold the data already.
Variants lower_op(const ir::op::Overwrite& op, const NodeContext& context);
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
// Such a problem with what fusions need to know of it, which a derived class holds.
class Described : public Problem {
 public:
  explicit Described(const Variants& of)
      : Problem(of[0].problem->family, of[0].problem->name, of[0].problem->footprint),
        kernel_(of[0].problem) {}

  Resources resources(const Candidate& candidate) const override { return kernel_->resources(candidate); }
  Rendered render(const Candidate& candidate, const Hints& hints) const override {
    return kernel_->render(candidate, hints);
  }

 private:
  std::shared_ptr<const Problem> kernel_;
};
// The tiled kernels cannot run over an empty axis. Where `size` can be 0 while the result has elements,
// `plain` serves.
Variants unless_empty(const Size& size, const View& result, Variants fast,
                      const std::function<Variants()>& plain);
// The view itself if TMA can describe it, else a copy with padded rows.
View tma_operand(const View& view, const NodeContext& context);
int power_of_two(int64_t least, int most);

}  // namespace ingot::codegen
