// A gather of single elements loads more bytes of 64-bit indices than of data. Where many elements share each
// index, the indices are stored in 16 or 32 bits instead.
// One that is out of range is clamped to another that is, so the same faults are reported.
#include "ir/bounds.h"
#include "ir/term.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

Value narrowed(const Value& index, int64_t most) {
  constexpr int64_t kFewestRepeats = 4;
  const Value& source = without_broadcast(index);
  const DType dtype = most < INT16_MAX ? DType::I16 : DType::I32;
  if (index->dtype != DType::I64 || most >= INT32_MAX || coordinate_axis(index) ||
      source->shape.back() == 1 ||
      product(index->shape).max() / kFewestRepeats < product(source->shape).max())
    return index;
  const bool fits = bounds_of(source).lie_within(0, static_cast<double>(most));
  const Term clamped = fits ? Term(source) : minimum(maximum(source, Size(-most - 1)), Size(most));
  return broadcast(build(as_type(clamped, dtype)), index->shape);
}

}  // namespace

void narrow_indices(Graph& graph) {
  if (!graph.counted.empty()) return;
  rewrite(graph, [](const Value& /*old*/, const Value& node) {
    if (!node->is<op::Gather>() || node->is_constant || node->rank() == 0 ||
        node->inputs[0]->rank() + 1 != std::ssize(node->inputs))
      return node;
    std::vector<Value> operands = node->operands();
    for (size_t i = 1; i < node->inputs.size(); ++i)
      operands[i] = narrowed(operands[i], node->inputs[0]->shape[i - 1].max());
    return with_operands(node, std::move(operands));
  });
}

}  // namespace ingot::passes
