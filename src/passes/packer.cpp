#include "passes/packer.h"

#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

std::vector<int> tokens_first(int rank, TokenAxes axes) {
  std::vector<int> order{axes.length};
  if (axes.batch >= 0 && axes.batch != axes.length) order.insert(order.begin(), axes.batch);
  for (int axis = 0; axis < rank; ++axis) {
    if (axis != axes.batch && axis != axes.length) order.push_back(axis);
  }
  return order;
}

Value Packer::packed(const Value& x, TokenAxes axes) {
  if (const auto found = packed_.find({x, axes}); found != packed_.end()) return found->second;
  const LayerScope scope(x->layers);
  Value result = pack(x, axes);
  return packed_[{x, axes}] = std::move(result);
}

Value Packer::whole(const Value& x) {
  if (const auto found = whole_.find(x); found != whole_.end()) return found->second;
  const LayerScope scope(x->layers);
  Value result = make_whole(x);
  return whole_[x] = std::move(result);
}

Value Packer::over_whole_inputs(const Value& x) {
  return with_operands(x, transformed(x->inputs, [&](const Value& input) { return whole(input); }));
}

Value Packer::pack(const Value& x, TokenAxes axes) {
  // Under a broadcast, a tensor may have one element for a sequence, or one for all.
  if (x->shape[axes.length] == 1) return axes.batch < 0 ? whole(x) : gather_tokens(whole(x), axes);
  if (Value special = pack_specially(x, axes)) return special;
  if (x->is<op::Iota>() && axes.batch < 0) return tokens_.place;
  const std::optional<InputAxes> inputs = padded_.input_axes(*x, axes);
  if (!inputs) return gather_tokens(whole(x), axes);
  Node node = *x;
  for (size_t i = 0; i < inputs->size(); ++i) {
    const std::optional<TokenAxes>& theirs = (*inputs)[i];
    node.inputs[i] = theirs ? packed(x->inputs[i], *theirs) : whole(x->inputs[i]);
  }
  if (axes.batch >= 0) node.shape[axes.batch] = 1;
  node.shape[axes.length] = tokens_.count;
  return node.is_view() ? apply_view(node, node.inputs[0]) : make_node(std::move(node));
}

Value Packer::gather_tokens(const Value& x, TokenAxes axes) const {
  const std::vector<int> order = tokens_first(x->rank(), axes);
  const Value data = permuted(x, order);
  std::vector<Value> indices{tokens_.sequence, tokens_.place};
  if (axes.batch == axes.length) {
    indices = {apply(Fn::Add, {apply(Fn::Mul, {indices[0], integer(padded_.length)}), indices[1]})};
  } else if (axes.batch < 0) {
    indices = {tokens_.place};
  } else if (x->shape[axes.length] == 1) {
    indices[1] = full({tokens_.count}, Size(0), DType::I64);
  }
  const Value rows = gather(data, indices, false);
  Shape shape = rows->shape;
  if (indices.size() == 2) shape.insert(shape.begin(), 1);
  return permuted(reshaped(rows, shape), inverse(order));
}

Value Packer::pack_attention(const Value& attention, const Size& longest) {
  Node node = *attention;
  for (Value& input : node.inputs) input = packed(input, PaddedBatch::axes_in(input->shape, 0, 2));
  node.inputs.insert(node.inputs.end(), 2, tokens_.offsets);
  std::get<op::Attention>(node.op).longest = {longest, longest};
  node.shape[0] = 1;
  node.shape[2] = tokens_.count;
  return make_node(std::move(node));
}

}  // namespace ingot::passes
