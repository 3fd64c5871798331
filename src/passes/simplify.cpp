// Local rewrites that never cost anything. Chiefly, work on repeated values happens before the repetition,
// which keeps a padding mask at [batch, keys] however the model spells it.
#include <algorithm>
#include <numeric>

#include "passes/expr_builder.h"
#include "passes/passes.h"
#include "passes/rewrite.h"
#include "passes/views.h"

namespace ingot::passes {

using namespace ir;

namespace {

// The least shape that all the values are broadcasts of.
Shape least_shape(const std::vector<Value>& values) {
  Shape shape(values[0]->shape.size(), 1);
  for (const Value& value : values) {
    if (filling_of(value) != nullptr) continue;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (const Size& size = without_broadcast(value)->shape[axis]; size != 1) shape[axis] = size;
    }
  }
  return shape;
}

Value shrunk(const Value& x, const Shape& shape) {
  if (const Step* filling = filling_of(x)) return full(shape, filling->scalar, x->dtype);
  return broadcast(without_broadcast(x), shape);
}

Value simplify_pointwise(const Value& node) {
  ExprBuilder builder;
  Value simple = builder.to_node(builder.inline_node(*node), *node);
  if (!simple->is<op::Pointwise>() || simple->inputs.empty()) return simple;
  Node small = *simple;
  small.shape = least_shape(small.inputs);
  if (small.shape == simple->shape) return simple;
  for (Value& input : small.inputs) input = shrunk(input, small.shape);
  return broadcast(make_node(std::move(small)), simple->shape);
}

// Indices that are coordinates or fixed only cut and reorder the data. Null if they do more.
Value gather_as_view(const Value& node) {
  Value data = node->inputs[0];
  const int count = static_cast<int>(node->inputs.size()) - 1;
  const Shape& indexed = node->inputs[1]->shape;
  std::vector<int> sources(data->rank(), -1);  // the result's axis that each of the data's becomes
  Shape shape = node->shape;
  std::fill_n(shape.begin(), indexed.size(), 1);
  for (int axis = 0; axis < count; ++axis) {
    const Value& index = node->inputs[1 + axis];
    Size start = 0, length = 1;
    if (const Step* filling = filling_of(index)) {
      start = std::get<Size>(filling->scalar);
    } else if (const auto along = coordinate_axis(index); along && shape[*along] == 1) {
      length = shape[*along] = indexed[*along];
      sources[axis] = *along;
    } else {
      return nullptr;
    }
    if (start.min() < 0 || !at_most(start + length, data->shape[axis]).always()) return nullptr;
    data = slice(data, axis, start, length);
  }
  std::vector<int> order(data->rank());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.begin() + count,
                   [&](int a, int b) { return sources[a] < sources[b]; });
  return broadcast(reshaped(permuted(data, order), shape), node->shape);
}

Value simplify_gather(const Value& node) {
  if (node->dtype != node->inputs[0]->dtype) return node;
  if (Value view = gather_as_view(node)) return view;
  std::vector<Value> indices(node->inputs.begin() + 1, node->inputs.end());
  const Shape shape = least_shape(indices);
  if (shape == indices[0]->shape || product(indices[0]->shape) == 0) return node;
  for (Value& index : indices) index = shrunk(index, shape);
  return broadcast(gather(node->inputs[0], indices, node->as<op::Gather>()->wrap_negative), node->shape);
}

Value simplify_concat(const Value& node) {
  const int axis = node->as<op::Concat>()->axis;
  std::vector<Value> parts = node->inputs;
  std::erase_if(parts, [&](const Value& part) { return part->shape[axis] == 0; });
  return parts.empty() || parts == node->inputs ? node : concat(parts, axis);
}

}  // namespace

void simplify(Graph& graph) {
  rewrite(graph, [](const Value& /*old*/, const Value& node) {
    if (node->is_view()) return apply_view(*node, node->inputs[0]);
    if (node->is<op::Iota>() && node->shape[0] == 1) return full({1}, Size(0), DType::I64);
    if (node->is<op::Pointwise>()) return simplify_pointwise(node);
    if (node->is<op::Gather>()) return simplify_gather(node);
    return node->is<op::Concat>() ? simplify_concat(node) : node;
  });
}

}  // namespace ingot::passes
