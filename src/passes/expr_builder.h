#pragma once

#include <functional>

#include "ir/graph.h"

namespace ingot::passes {

// Builds an expression over graph values. Equal instructions are shared, and trivial ones are simplified
// away. Functions return the index of an instruction.
class ExprBuilder {
 public:
  int operand(const ir::Value& value);
  int scalar(ir::Scalar value, DType dtype);
  int apply(ir::Fn fn, DType dtype, std::vector<int> arguments);
  // Appends `expr`, with the given instructions in place of its operands.
  int append(const ir::Expr& expr, const std::vector<int>& operands);
  // Appends a pointwise node's expression, over its own operands or, if given, their images under `map`.
  int inline_node(const ir::Node& pointwise, const std::function<ir::Value(const ir::Value&)>& map = {});

  ir::Instruction instruction(int index) const { return expr_.instructions[index]; }
  ir::Value operand_at(int index) const;  // null unless the instruction reads an operand

  struct Result {
    ir::Expr expr;
    std::vector<ir::Value> operands;
  };
  // What instruction `result` needs, and no more. `first`, if given, becomes operand 0.
  Result finish(int result, const ir::Value& first = nullptr) const;
  // A node of `like`'s shape, type and layers.
  ir::Value to_node(int result, const ir::Node& like) const;

 private:
  int intern(ir::Instruction instruction);
  bool is_scalar(int index, double value) const;
  int simplified(ir::Fn fn, DType dtype, const std::vector<int>& arguments);  // -1 if there is nothing to do
  int simplified_power(DType dtype, int base, int exponent);

  ir::Expr expr_;
  std::vector<ir::Value> operands_;
};

}  // namespace ingot::passes
