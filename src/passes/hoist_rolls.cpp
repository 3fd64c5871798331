// A roll of a norm's rows becomes the norm of rolled rows. The norm's kernel then reads through the roll, and
// can write in any order, such as by windows. Each row has the same statistics in either place, so it is
// exact.
#include <algorithm>

#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

// Whether it joins two slices of a tensor that nothing else reads.
bool is_only_roll(const Value& node, const Users& users) {
  const auto* joined = node->as<op::Concat>();
  if (joined == nullptr || node->inputs.size() != 2 || !node->inputs[0]->is<op::Slice>()) return false;
  const Value& source = node->inputs[0]->inputs[0];
  const auto is_part = [&](const Value& part) {
    const auto* cut = part->as<op::Slice>();
    return cut != nullptr && cut->axis == joined->axis && part->inputs[0] == source && users.only(part);
  };
  return std::ranges::all_of(node->inputs, is_part) && users.of(source).size() == 2 &&
         source->shape == node->shape;
}

}  // namespace

void hoist_rolls(Graph& graph) {
  if (!graph.counted.empty()) return;
  const Users users(graph);
  rewrite(graph, [&](const Value& old, const Value& node) {
    if (old->is_constant || !is_only_roll(old, users) || !node->inputs[0]->is<op::Slice>()) return node;
    const Value& source = node->inputs[0]->inputs[0];
    const auto* norm = source->as<op::Normalize>();
    const int axis = node->as<op::Concat>()->axis;
    const auto repeats = [&](const Value& operand) { return without_broadcast(operand)->shape[axis] == 1; };
    if (norm == nullptr || norm->axes != std::vector{node->rank() - 1} || axis == node->rank() - 1 ||
        !std::ranges::all_of(source->epilogue.operands, repeats))
      return node;
    std::vector<Value> operands = source->operands();
    operands[0] = concat(
        transformed(node->inputs, [&](const Value& part) { return apply_view(*part, operands[0]); }), axis);
    return with_operands(source, std::move(operands));
  });
}

}  // namespace ingot::passes
