// A mask computed from smaller tensors is computed inside the attention kernel, so that it never takes
// queries x keys of memory. Its causal part becomes the flag that lets the kernel skip tiles.
#include <algorithm>
#include <limits>

#include "passes/expr_builder.h"
#include "passes/passes.h"
#include "passes/rewrite.h"
#include "passes/views.h"

namespace ingot::passes {

using namespace ir;

namespace {

constexpr int kQueryAxis = 2, kKeyAxis = 3;
constexpr size_t kMostSteps = 32;

int inline_mask(ExprBuilder& builder, const Value& x, size_t budget) {
  const Shape& real = without_broadcast(x)->shape;
  std::vector<Value> views;
  Value root = x;
  for (; root->is_view(); root = root->inputs[0]) views.push_back(root);
  const auto* pointwise = root->as<op::Pointwise>();
  if (pointwise == nullptr || real[kQueryAxis] == 1 || real[kKeyAxis] == 1 ||
      pointwise->expr.steps.size() > budget) {
    return builder.operand(x);
  }
  // Reading several full-sized operands would cost more than reading their result.
  const auto is_full_sized = [](const Value& input) { return !input->is<op::Broadcast>(); };
  if (std::count_if(root->inputs.begin(), root->inputs.end(), is_full_sized) > 1) return builder.operand(x);

  std::vector<int> operands;
  for (Value input : root->inputs) {
    for (auto view = views.rbegin(); view != views.rend(); ++view) input = apply_view(**view, input);
    operands.push_back(inline_mask(builder, input, budget - pointwise->expr.steps.size()));
  }
  return builder.append(pointwise->expr, operands);
}

bool is_coordinate(const ExprBuilder& builder, int step, int axis) {
  const Value operand = builder.operand_at(step);
  return operand && coordinate_axis(operand) == axis;
}

// The condition without its conjunct `key <= query`.
int without_causal(ExprBuilder& builder, int condition, bool& causal) {
  const Step step = builder.step(condition);
  if (step.fn == Fn::And) {
    return builder.apply(Fn::And, DType::Bool,
                         {without_causal(builder, step.arguments[0], causal),
                          without_causal(builder, step.arguments[1], causal)});
  }
  if (step.fn != Fn::LessEqual || !is_coordinate(builder, step.arguments[0], kKeyAxis) ||
      !is_coordinate(builder, step.arguments[1], kQueryAxis)) {
    return condition;
  }
  causal = true;
  return builder.scalar(Size(1), DType::Bool);
}

bool is_scalar(const Step& step, double value) {
  return step.fn == Fn::Scalar && step.scalar == Scalar(value);
}

Value fuse_mask(const Value& node) {
  Node fused = *node;
  auto& attention = std::get<op::Attention>(fused.op);
  ExprBuilder builder;
  std::vector<int> operands;
  for (size_t i = 3; i < node->inputs.size(); ++i)
    operands.push_back(inline_mask(builder, node->inputs[i], kMostSteps));
  int bias = builder.append(attention.bias, operands);

  if (Step top = builder.step(bias);
      top.fn == Fn::Select &&
      is_scalar(builder.step(top.arguments[2]), -std::numeric_limits<double>::infinity())) {
    top.arguments[0] = without_causal(builder, top.arguments[0], attention.causal);
    bias = builder.apply(Fn::Select, top.dtype, top.arguments);
  }
  auto [expr, inputs] = builder.finish(bias);
  attention.bias = is_scalar(builder.step(bias), 0) ? Expr{} : std::move(expr);
  fused.inputs.resize(3);
  fused.inputs.insert(fused.inputs.end(), inputs.begin(), inputs.end());
  return make_node(std::move(fused));
}

}  // namespace

void fuse_attention_masks(Graph& graph) {
  rewrite(graph, [](const Value& /*old*/, const Value& node) {
    const auto* attention = node->as<op::Attention>();
    return attention != nullptr && !attention->bias.empty() ? fuse_mask(node) : node;
  });
}

}  // namespace ingot::passes
