// A node's epilogue or pointwise work, rebuilt with scales. Those that are known when weights are set fold
// into the constants that it has already, so that an element takes few instructions.
#pragma once

#include "passes/expr_builder.h"

namespace ingot::passes {

// A tensor as stored, and what to multiply it by. Each factor broadcasts to it.
struct Factored {
  ir::Value stored;
  std::vector<ir::Value> factors;
};

class ScaledWork {
 public:
  // `operands` stand for those of the node's expression. Unless it is pointwise, the first is the node
  // itself, without an epilogue.
  ScaledWork(const ir::Value& node, const std::vector<Factored>& operands);
  explicit ScaledWork(const ir::Value& node);

  ir::Value stored() const { return finish(result_, node_->dtype); }
  ir::Value stored_times(const ir::Value& positive_factor, DType dtype);

 private:
  bool is_constant(int instruction) const;
  bool absorbs(int instruction, bool is_positive) const;
  int times(int instruction, const ir::Value& factor, bool is_positive);
  int repeat(const ir::Instruction& instruction, const std::vector<int>& arguments);
  ir::Value finish(int result, DType dtype) const;

  ir::Value node_, bare_;
  ExprBuilder builder_;
  int result_ = 0;
};

// The same node, with its own type and no epilogue.
ir::Value without_epilogue(ir::Node node);

}  // namespace ingot::passes
