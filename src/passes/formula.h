// For matching arithmetic however it is split among pointwise nodes.
#pragma once

#include <optional>
#include <utility>

#include "ir/graph.h"

namespace ingot::passes {

// An instruction of a pointwise node, or another node as a whole. Reading a pointwise operand leads on into
// its instructions.
class Formula {
 public:
  explicit Formula(const ir::Value& x);

  bool is(ir::Fn fn) const { return instruction_ >= 0 && instruction().fn == fn; }
  Formula operator[](int argument) const { return {node_, instruction().arguments[argument]}; }
  // Both orders of the arguments, if the formula is this function.
  std::vector<std::pair<Formula, Formula>> commuted(ir::Fn fn) const;

  std::optional<double> number() const;
  std::optional<Size> size() const;
  ir::Value value() const;  // the node that holds it; null for an instruction within one
  bool equals(const Formula& other, int depth = 4) const;

 private:
  Formula(ir::Value node, int instruction);
  const ir::Instruction& instruction() const {
    return node_->as<ir::op::Pointwise>()->expr.instructions[instruction_];
  }

  ir::Value node_;
  int instruction_;  // -1 unless the node is pointwise
};

}  // namespace ingot::passes
