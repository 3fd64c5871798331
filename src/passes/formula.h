// For matching arithmetic however it is split among pointwise nodes.
#pragma once

#include <optional>
#include <utility>

#include "ir/graph.h"

namespace ingot::passes {

// A step of a pointwise node, or another node as a whole. Reading a pointwise operand leads on into its
// steps.
class Formula {
 public:
  explicit Formula(const ir::Value& x);

  bool is(ir::Fn fn) const { return step_ >= 0 && step().fn == fn; }
  Formula operator[](int argument) const { return {node_, step().arguments[argument]}; }
  // Both orders of the arguments, if the formula is this function.
  std::vector<std::pair<Formula, Formula>> commuted(ir::Fn fn) const;

  std::optional<double> number() const;
  std::optional<Size> size() const;
  ir::Value value() const;  // the node that holds it; null for a step within one
  bool equals(const Formula& other, int depth = 4) const;

 private:
  Formula(ir::Value node, int step);
  const ir::Step& step() const { return node_->as<ir::op::Pointwise>()->expr.steps[step_]; }

  ir::Value node_;
  int step_;  // -1 unless the node is pointwise
};

}  // namespace ingot::passes
