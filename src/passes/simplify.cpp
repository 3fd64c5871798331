// Local rewrites that never cost anything. Chiefly, work on repeated values happens before the repetition,
// which keeps a padding mask at [batch, keys] however the model spells it.
// They assume nothing of the values: `x * 0`, `x - x` and `x + 0` stay, for NaN and the sign of zero.
#include <algorithm>

#include "passes/expr_builder.h"
#include "passes/formula.h"
#include "passes/rewrite.h"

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
  if (const Instruction* filling = filling_of(x)) return full(shape, filling->scalar, x->dtype);
  return broadcast(without_broadcast(x), shape);
}

// The same work on one operand, which may be repeated under reshapes and permutations, as in an upsampling.
Value before_repetition(const Node& work, const Value& x) {
  Value under = x;
  while (only_reorders(under)) under = Value(under->inputs[0]);
  if (under->is<op::Broadcast>()) return apply_view(*x, before_repetition(work, x->inputs[0]));
  Node small = work;
  small.inputs = {x}, small.shape = x->shape;
  return make_node(std::move(small));
}

Value simplify_pointwise(const Value& node) {
  ExprBuilder builder;
  Value simple = builder.to_node(builder.inline_node(*node), *node);
  if (!simple->is<op::Pointwise>() || simple->inputs.empty()) return simple;
  if (simple->inputs.size() == 1 && only_reorders(simple->inputs[0])) {
    const Value hoisted = before_repetition(*simple, simple->inputs[0]);
    return hoisted->is_view() ? hoisted : simple;
  }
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
    if (const Instruction* filling = filling_of(index)) {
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
  std::vector<int> order = all_axes(data);
  std::stable_sort(order.begin(), order.begin() + count,
                   [&](int a, int b) { return sources[a] < sources[b]; });
  return broadcast(reshaped(permuted(data, order), shape), node->shape);
}

// Takes `factor` times the index off `strides`. False unless the index is a sum of multiples of coordinates.
bool subtract_index(Shape& strides, const Formula& index, const Size& factor, int depth) {
  if (depth == 0) return false;
  if (index.is(Fn::Add))
    return subtract_index(strides, index[0], factor, depth - 1) &&
           subtract_index(strides, index[1], factor, depth - 1);
  for (const auto& [other, multiple] : index.commuted(Fn::Mul)) {
    if (multiple.size()) return subtract_index(strides, other, factor * *multiple.size(), depth - 1);
  }
  const Value x = index.value();
  if (x && x->is<op::Broadcast>()) return subtract_index(strides, Formula(x->inputs[0]), factor, depth - 1);
  const std::optional<int> axis = x ? coordinate_axis(x) : std::nullopt;
  if (axis) strides[*axis] = strides[*axis] - factor;
  return axis || index.size() == Size(0);
}

// Whether it reads every row in order, as `mask.flatten()[batch * length + key]` does.
bool only_unflattens(const Value& gather) {
  const Value& index = gather->inputs[1];
  Shape strides(index->rank());
  Size count = 1;
  for (int axis = index->rank(); axis-- > 0; count = count * index->shape[axis]) {
    if (index->shape[axis] != 1) strides[axis] = count;
  }
  return gather->inputs.size() == 2 && count == gather->inputs[0]->shape[0] &&
         subtract_index(strides, Formula(index), 1, 8) && strides == Shape(index->rank());
}

Value simplify_gather(const Value& node) {
  if (node->dtype != node->inputs[0]->dtype) return node;
  if (only_unflattens(node)) return reshaped(node->inputs[0], node->shape);
  if (Value view = gather_as_view(node)) return view;
  std::vector<Value> indices(node->inputs.begin() + 1, node->inputs.end());
  const Shape shape = least_shape(indices);
  if (shape == indices[0]->shape || product(indices[0]->shape) == 0) return node;
  for (Value& index : indices) index = shrunk(index, shape);
  return broadcast(gather(node->inputs[0], indices, node->as<op::Gather>()->wrap_negative), node->shape);
}

// If the parts are neighbouring slices of one tensor, the slice that they make up. Otherwise null.
Value rejoined(const Node& node, int axis) {
  const auto* first = node.inputs[0]->as<op::Slice>();
  if (first == nullptr) return nullptr;
  const Value& source = node.inputs[0]->inputs[0];
  Size end = first->start;
  for (const Value& part : node.inputs) {
    if (part->op != Op(op::Slice{axis, end}) || part->inputs[0] != source) return nullptr;
    end = end + part->shape[axis];
  }
  return slice(source, axis, first->start, node.shape[axis]);
}

Value simplify_concat(const Value& node) {
  const int axis = node->as<op::Concat>()->axis;
  if (Value whole = rejoined(*node, axis)) return whole;
  std::vector<Value> parts = node->inputs;
  std::erase_if(parts, [&](const Value& part) { return part->shape[axis] == 0; });
  return parts.empty() || parts == node->inputs ? node : concat(parts, axis);
}

// A slice within one part of a concatenation reads that part. ONNX stacks a gather's indices, for one.
Value simplify_view(const Value& node) {
  const Value view = apply_view(*node, node->inputs[0]);
  const auto* cut = view->as<op::Slice>();
  const auto* joined = cut != nullptr && cut->step == 1 ? view->inputs[0]->as<op::Concat>() : nullptr;
  if (joined == nullptr || joined->axis != cut->axis) return view;
  Size start = cut->start;
  for (const Value& part : view->inputs[0]->inputs) {
    if (start.min() < 0) break;
    if (at_most(start + view->shape[cut->axis], part->shape[cut->axis]).always())
      return apply_view({.op = op::Slice{cut->axis, start}, .shape = view->shape}, part);
    start = start - part->shape[cut->axis];
  }
  return view;
}

}  // namespace

void simplify(Graph& graph) {
  rewrite(graph, [](const Value& /*old*/, const Value& node) {
    if (node->is_view()) return simplify_view(node);
    if (node->is<op::Iota>() && node->shape[0] == 1) return full({1}, Size(0), DType::I64);
    if (node->is<op::Pointwise>()) return simplify_pointwise(node);
    if (node->is<op::Gather>()) return simplify_gather(node);
    return node->is<op::Concat>() ? simplify_concat(node) : node;
  });
}

}  // namespace ingot::passes
