#include "ir/build.h"

#include <algorithm>
#include <numeric>

#include "ir/rules.h"

namespace ingot::ir {
namespace {

// `shape` is for the primitives whose inputs do not decide it.
Value make(Op op, std::vector<Value> inputs, Shape shape = {}) {
  Node node{.op = std::move(op), .inputs = std::move(inputs), .shape = std::move(shape)};
  Type type = infer(node);
  node.dtype = type.dtype;
  node.shape = std::move(type.shape);
  return make_node(std::move(node));
}

// Broadcasts the values against each other, and returns their shape.
Shape broadcast_together(std::vector<Value>& values) {
  Shape shape;
  for (const Value& value : values) {
    if (value->shape.size() > shape.size())
      shape.insert(shape.begin(), value->shape.size() - shape.size(), 1);
    auto common = shape.end() - value->rank();
    for (const Size& size : value->shape) {
      if (*common == 1) *common = size;
      if (size != 1 && size != *common) refuse("shapes {} and {} do not broadcast", shape, value->shape);
      ++common;
    }
  }
  for (Value& value : values) value = broadcast(value, shape);
  return shape;
}

std::vector<int> resolve_axes(std::vector<int> axes, int rank) {
  for (int& axis : axes) axis = resolve_axis(axis, rank);
  std::sort(axes.begin(), axes.end());
  return axes;
}

}  // namespace

Value input(std::string name, DType dtype, Shape shape, std::vector<int> order) {
  return make_node(
      {.op = op::Input{std::move(name), std::move(order)}, .dtype = dtype, .shape = std::move(shape)});
}

Value weight(const Weight& declared) {
  return make_node({.op = op::Weight{declared.names.at(0)},
                    .dtype = declared.dtype,
                    .shape = Shape(declared.shape.begin(), declared.shape.end())});
}

Value iota(const Size& length) { return make(op::Iota{}, {}, {length}); }

Value full(Shape shape, Scalar value, DType dtype) {
  Expr expr;
  expr.scalar(std::move(value), dtype);
  return make(op::Pointwise{std::move(expr)}, {}, std::move(shape));
}

Value pointwise(Expr expr, std::vector<Value> operands) {
  Shape shape = broadcast_together(operands);
  return make(op::Pointwise{std::move(expr)}, std::move(operands), std::move(shape));
}

Value apply(Fn fn, std::vector<Value> operands) {
  Expr expr;
  std::vector<int> arguments;
  DType dtype = DType::Bool;
  for (int i = 0; i < std::ssize(operands); ++i) {
    arguments.push_back(expr.operand(i, operands[i]->dtype));
    dtype = promote(dtype, operands[i]->dtype);
  }
  expr.apply(fn, is_comparison(fn) ? DType::Bool : dtype, std::move(arguments));
  return pointwise(std::move(expr), std::move(operands));
}

Value cast(const Value& x, DType dtype) {
  if (x->dtype == dtype) return x;
  Expr expr;
  expr.apply(Fn::Cast, dtype, {expr.operand(0, x->dtype)});
  return pointwise(std::move(expr), {x});
}

Value reshape(const Value& x, Shape shape) {
  if (x->shape == shape) return x;
  if (x->is<op::Reshape>()) return reshape(x->inputs[0], std::move(shape));
  return make(op::Reshape{}, {x}, std::move(shape));
}

Value permute(const Value& x, std::vector<int> order) {
  for (int& axis : order) axis = resolve_axis(axis, x->rank());
  Value result = make(op::Permute{order}, {x});
  if (std::is_sorted(order.begin(), order.end())) return x;
  const auto* inner = x->as<op::Permute>();
  if (inner == nullptr) return result;
  for (int& axis : order) axis = inner->order[axis];
  return permute(x->inputs[0], std::move(order));
}

Value slice(const Value& x, int axis, const Size& start, const Size& length, int64_t step) {
  axis = resolve_axis(axis, x->rank());
  if (length == 1 && step != 0) step = 1;
  if (start == 0 && step == 1 && length == x->shape[axis]) return x;
  Shape shape = x->shape;
  shape[axis] = length;
  Value result = make(op::Slice{axis, start, step}, {x}, std::move(shape));
  const auto* inner = x->as<op::Slice>();
  if (inner == nullptr || inner->axis != axis) return result;
  return slice(x->inputs[0], axis, inner->start + start * inner->step, length, step * inner->step);
}

Value broadcast(const Value& x, Shape shape) {
  if (x->shape == shape) return x;
  if (x->shape.size() < shape.size()) {
    const Value& source = x->is<op::Broadcast>() ? x->inputs[0] : x;
    Shape ranked = source->shape;
    ranked.insert(ranked.begin(), shape.size() - ranked.size(), 1);
    Shape repeated = x->shape;
    repeated.insert(repeated.begin(), shape.size() - repeated.size(), 1);
    return broadcast(broadcast(reshape(source, std::move(ranked)), std::move(repeated)), std::move(shape));
  }
  Value result = make(op::Broadcast{}, {x}, shape);
  return x->is<op::Broadcast>() ? broadcast(x->inputs[0], std::move(shape)) : result;
}

Value pad(const Value& x, Shape before, Shape after, double value) {
  Value result = make(op::Pad{std::move(before), std::move(after), value}, {x});
  return result->shape == x->shape ? x : result;
}

Value concat(std::vector<Value> parts, int axis) {
  if (parts.empty()) refuse("there is nothing to concatenate");
  axis = resolve_axis(axis, parts[0]->rank());
  return parts.size() == 1 ? parts[0] : make(op::Concat{axis}, std::move(parts));
}

Value gather(const Value& data, std::vector<Value> indices, bool wrap_negative) {
  broadcast_together(indices);
  indices.insert(indices.begin(), data);
  return make(op::Gather{wrap_negative}, std::move(indices));
}

Value blend(const Value& data, const Value& weights, std::vector<Value> indices, int tap_axes) {
  indices.insert(indices.begin(), weights);
  broadcast_together(indices);
  indices.insert(indices.begin(), data);
  return make(op::Blend{tap_axes}, std::move(indices));
}

Value scatter(op::Scatter op, const Value& data, const Value& updates, std::vector<Value> indices) {
  indices.insert(indices.begin(), {data, updates});
  return make(std::move(op), std::move(indices));
}

Value overwrite(op::Overwrite op, const Value& data, const Value& updates, const Value& indices) {
  return make(op, {data, updates, indices});
}

Value sort(const Value& x, int axis, bool descending, const Size& count) {
  return make(op::Sort{resolve_axis(axis, x->rank()), descending, count}, {x});
}

Value reduce(Reduction kind, const Value& x, std::vector<int> axes) {
  return make(op::Reduce{kind, resolve_axes(std::move(axes), x->rank())}, {x});
}

Value scan(Reduction kind, const Value& x, int axis) {
  return make(op::Scan{kind, resolve_axis(axis, x->rank())}, {x});
}

Value normalize(op::Normalize::Kind kind, const Value& x, std::vector<int> axes, double epsilon) {
  return make(op::Normalize{kind, resolve_axes(std::move(axes), x->rank()), epsilon}, {x});
}

Value matmul(const Value& a, const Value& b) { return make(op::MatMul{}, {a, b}); }

Value convolution(const Value& x, const Value& filter, const Window& window, int64_t groups,
                  std::vector<int> depth) {
  return make(op::Convolution{.window = window, .groups = groups, .depth = std::move(depth)}, {x, filter});
}

Value pool(Reduction kind, const Value& x, std::array<int64_t, 2> size, const Window& window) {
  return make(op::Pool{kind, size, window}, {x});
}

Value search(const Value& sorted, const Value& values) { return make(op::Search{}, {sorted, values}); }

Value check_offsets(const Value& offsets, const Size& rows, const Size& longest) {
  return make(op::CheckOffsets{rows, longest}, {offsets});
}

Value reduce_sequences(Reduction kind, const Value& x, const Value& offsets) {
  return make(op::ReduceSequences{kind}, {x, offsets});
}

Value attention(op::Attention op, std::vector<Value> inputs) {
  return make(std::move(op), std::move(inputs));
}

Value suppress(const Value& boxes, const Value& classes, double threshold) {
  return make(op::Suppress{threshold}, {boxes, classes});
}

Value roi_align(op::RoiAlign op, std::vector<Value> inputs) { return make(std::move(op), std::move(inputs)); }

Value checked(const Value& condition, std::string message) {
  return make(op::Check{std::move(message)}, {condition});
}

Value stored_as(const Value& x, DType dtype) {
  if (x->dtype == dtype) return x;
  Node node = *x;
  node.dtype = dtype;
  return make_node(std::move(node));
}

Value move_axis(const Value& x, int from, int to) {
  std::vector<int> order = all_axes(x);
  from = resolve_axis(from, x->rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + resolve_axis(to, x->rank()), from);
  return permute(x, order);
}

Value along(const Value& vector, int axis, int rank) {
  Shape shape(rank, 1);
  shape[resolve_axis(axis, rank)] = product(vector->shape);
  return reshape(vector, shape);
}

Value positions(const Value& x, int axis) {
  return along(iota(x->shape[resolve_axis(axis, x->rank())]), axis, x->rank());
}

Value never_empty(const Value& x, int axis) {
  Shape after(x->rank(), 0);
  after[axis] = 1;
  return x->shape[axis].min() > 0 ? x : pad(x, Shape(x->rank(), 0), after, 0);
}

Value index_select(const Value& x, int axis, const Value& indices) {
  return move_axis(gather(move_axis(x, axis, 0), {reshape(indices, {product(indices->shape)})}, false), 0,
                   axis);
}

std::vector<int> all_axes(const Value& x) {
  std::vector<int> axes(x->rank());
  std::iota(axes.begin(), axes.end(), 0);
  return axes;
}

std::vector<int> inverse(const std::vector<int>& order) {
  std::vector<int> result(order.size());
  for (int i = 0; i < std::ssize(order); ++i) result.at(order[i]) = i;
  return result;
}

}  // namespace ingot::ir
