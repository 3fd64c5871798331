// A pointwise node becomes the epilogue of the matmul, convolution, norm or other kernel that feeds it alone.
// It assumes that the result need not be rounded in between; round_before_tests.cpp has the exceptions.
#include <algorithm>

#include "passes/expr_builder.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

bool has_room_for_epilogue(const Node& node) { return takes_epilogue(node.op) && node.epilogue.expr.empty(); }

// A norm with two scales is better computed twice than stored and read twice.
bool is_worth_repeating(const Value& x, const Users& users) {
  const auto only_scales = [&](const Value& user) {
    return user && user->is<op::Pointwise>() && std::ranges::all_of(user->inputs, [&](const Value& input) {
             return input == x || input->is_constant;
           });
  };
  return x->is<op::Normalize>() && users.of(x).size() == 2 && std::ranges::all_of(users.of(x), only_scales);
}

}  // namespace

bool is_epilogue(const Value& pointwise, const Users& users) {
  return std::ranges::any_of(pointwise->inputs, [&](const Value& input) {
    return has_room_for_epilogue(*input) && users.only(input) && input->is_constant == pointwise->is_constant;
  });
}

void fuse_epilogues(Graph& graph) {
  const Users users(graph);
  Depths depths;
  rewrite(graph, [&](const Value& old, const Value& node) {
    depths.of(node);  // in order, which keeps the recursion shallow
    if (!node->is<op::Pointwise>()) return node;
    Value anchor;
    for (size_t i = 0; i < node->inputs.size(); ++i) {
      const Value& input = node->inputs[i];
      const bool fits = has_room_for_epilogue(*input) &&
                        (users.only(old->inputs[i]) == old || is_worth_repeating(old->inputs[i], users)) &&
                        input->is_constant == node->is_constant;
      if (fits && (!anchor || depths.of(input) > depths.of(anchor))) anchor = input;
    }
    if (!anchor) return node;

    ExprBuilder builder;
    auto [expr, operands] = builder.finish(builder.inline_node(*node), anchor);
    Node fused = *anchor;
    fused.dtype = node->dtype;
    fused.epilogue = {std::move(expr), {operands.begin() + 1, operands.end()}};
    add_layers(fused.layers, node->layers);
    return make_node(std::move(fused));
  });
}

}  // namespace ingot::passes
