#include "passes/scaled_work.h"

#include "ir/rules.h"
#include "ir/term.h"
#include "passes/views.h"

namespace ingot::passes {

using namespace ir;

namespace {

std::vector<Factored> own_operands(const Value& node) {
  std::vector<Value> operands = node->is<op::Pointwise>() ? node->inputs : node->epilogue.operands;
  if (!node->is<op::Pointwise>()) operands.insert(operands.begin(), without_epilogue(*node));
  return transformed(operands, [](const Value& x) { return Factored{x}; });
}

bool is_zero(const Instruction& instruction) {
  return instruction.fn == Fn::Scalar &&
         (instruction.scalar == Scalar(0.0) || instruction.scalar == Scalar(Size(0)));
}

}  // namespace

Value without_epilogue(Node node) {
  node.epilogue = {};
  node.dtype = infer(node).dtype;
  return make_node(std::move(node));
}

ScaledWork::ScaledWork(const Value& node) : ScaledWork(node, own_operands(node)) {}

ScaledWork::ScaledWork(const Value& node, const std::vector<Factored>& operands)
    : node_(node), bare_(node->is<op::Pointwise>() ? nullptr : operands[0].stored) {
  std::vector<int> values;
  for (const auto& [stored, factors] : operands) {
    values.push_back(builder_.operand(stored));
    for (const Value& factor : factors) values.back() = times(values.back(), factor, true);
  }
  const auto rule = [&](const Instruction& each, const std::vector<int>& arguments) {
    return repeat(each, arguments);
  };
  result_ = node->expr().empty() ? values[0] : interpret(node->expr(), values, rule);
}

bool ScaledWork::is_constant(int instruction) const {
  const Value operand = builder_.operand_at(instruction);
  return operand && operand->is<op::Broadcast>() && operand->inputs[0]->is_constant &&
         computed_as(operand->dtype) == DType::F32;
}

// Whether a further factor would cost it no instruction.
bool ScaledWork::absorbs(int instruction, bool is_positive) const {
  const Instruction each = builder_.instruction(instruction);
  const auto recur = [&](int argument) { return absorbs(argument, is_positive); };
  switch (each.fn) {
    case Fn::Mul:
      return std::ranges::any_of(each.arguments, [&](int argument) { return is_constant(argument); });
    case Fn::Max:
    case Fn::Min: return is_positive && std::ranges::all_of(each.arguments, recur);
    case Fn::Add:
    case Fn::Sub: return std::ranges::all_of(each.arguments, recur);
    default: return is_constant(instruction) || is_zero(each);
  }
}

int ScaledWork::times(int instruction, const Value& factor, bool is_positive) {
  Instruction each = builder_.instruction(instruction);
  if (!without_broadcast(factor)->is_constant || !absorbs(instruction, is_positive))
    return builder_.apply(Fn::Mul, DType::F32,
                          {instruction, builder_.operand(broadcast(factor, node_->shape))});
  if (is_zero(each)) return instruction;
  if (is_constant(instruction)) {
    const Term own = as_type(without_broadcast(builder_.operand_at(instruction)), DType::F32);
    return builder_.operand(broadcast(build(own * without_broadcast(factor)), node_->shape));
  }
  for (int& argument : each.arguments) {
    if (each.fn == Fn::Mul && !is_constant(argument)) continue;
    argument = times(argument, factor, is_positive);
    if (each.fn == Fn::Mul) break;
  }
  return builder_.apply(each.fn, DType::F32, each.arguments);
}

int ScaledWork::repeat(const Instruction& instruction, const std::vector<int>& arguments) {
  for (int i = 0; i < 2 && instruction.fn == Fn::Mul; ++i) {
    if (is_constant(arguments[i])) return times(arguments[1 - i], builder_.operand_at(arguments[i]), false);
  }
  Expr alone;
  Instruction own = instruction;
  for (int i = 0; i < std::ssize(arguments); ++i)
    own.arguments[i] = alone.operand(i, builder_.instruction(arguments[i]).dtype);
  alone.append(own);
  return builder_.append(alone, arguments);
}

Value ScaledWork::stored_times(const Value& positive_factor, DType dtype) {
  return finish(times(result_, positive_factor, true), dtype);
}

Value ScaledWork::finish(int result, DType dtype) const {
  Node node = bare_ ? *bare_ : *node_;
  node.dtype = dtype;
  if (!bare_) return builder_.to_node(result, node);
  auto [expr, operands] = builder_.finish(result, bare_);
  node.epilogue = {std::move(expr), {operands.begin() + 1, operands.end()}};
  return make_node(std::move(node));
}

}  // namespace ingot::passes
