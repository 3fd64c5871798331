// Attention, dense and packed, and the conversions of packed tensors.
#include <cmath>

#include "import/composites/composites.h"

namespace ingot::importer {
namespace {

// [batch..., rows, columns] as [batch, heads, rows, columns].
Value with_four_axes(const Value& x) {
  if (x->rank() >= 4) return flatten(x, 0, -4);
  return with_four_axes(unsqueeze(x, -3));
}

// In grouped-query attention, neighbouring query heads share one head of keys and values.
Value with_heads_of(const Value& q, const Value& x) {
  if (q->rank() < 3 || x->rank() < 3 || size_of(x, -3) == 1 || size_of(q, -3) == 1) return x;
  const auto group = exact_div(size_of(q, -3), size_of(x, -3));
  if (!group && size_of(q, -3).is_constant() && size_of(x, -3).is_constant()) {
    refuse(
        "{} heads of queries cannot share {} heads of keys and values; the first must be a multiple of the "
        "second",
        size_of(q, -3), size_of(x, -3));
  }
  return group ? repeat_each(x, -3, *group) : x;
}

Value fitted(const char* what, const Value& x, const Shape& shape) {
  bool fits = x->rank() <= std::ssize(shape);
  for (int i = 1; fits && i <= x->rank(); ++i)
    fits = size_of(x, -i) == 1 || !equal(size_of(x, -i), shape.end()[-i]).never();
  if (!fits) refuse("{} has the shape {}, which does not broadcast to {}", what, x->shape, shape);
  return with_four_axes(broadcast_to(x, shape));
}

// Soft cap, bias and mask, in that order. Their tensors join `inputs`.
ir::Expr score_function(const AttentionOptions& options, const Shape& scores, std::vector<Value>& inputs) {
  const DType dtype = ir::computed_as(inputs[0]->dtype);
  ir::Expr expr;
  int score = expr.operand(0, dtype), count = 0;
  const auto operand = [&](const Value& x) {
    inputs.push_back(x);
    return expr.operand(++count, x->dtype);
  };
  if (const auto cap = options.softcap) {
    if (!(*cap > 0) || std::isinf(*cap)) refuse("softcap is {}; give a positive number", *cap);
    const int ratio = expr.apply(Fn::Mul, dtype, {score, expr.scalar(1 / *cap, dtype)});
    score = expr.apply(Fn::Mul, dtype, {expr.apply(Fn::Tanh, dtype, {ratio}), expr.scalar(*cap, dtype)});
  }
  if (const Value& bias = options.bias) {
    if (!is_float(bias->dtype))
      refuse("the bias is {}; give floats, or pass booleans as the mask", bias->dtype);
    int added = operand(fitted("the bias", bias, scores));
    if (ir::computed_as(bias->dtype) != dtype) added = expr.apply(Fn::Cast, dtype, {added});
    score = expr.apply(Fn::Add, dtype, {score, added});
  }
  if (const Value& mask = options.mask) {
    if (mask->dtype != DType::Bool)
      refuse("the mask is {}; give booleans, or pass floats as the bias", mask->dtype);
    const int visible = operand(fitted("the mask", mask, scores));
    expr.apply(Fn::Select, dtype, {visible, score, expr.scalar(-kInfinity, dtype)});
  }
  return expr.instructions.size() > 1 ? expr : ir::Expr{};
}

Value layout_for(const AttentionOptions& options, const Shape& scores) {
  const int64_t size = options.block_size;
  if (size < 16 || size % 16 != 0) refuse("block_size is {}; give a multiple of 16, such as 64 or 128", size);
  if (options.layout->dtype != DType::Bool) refuse("the layout is {}; give booleans", options.layout->dtype);
  Shape blocks = scores;
  for (auto length = blocks.end() - 2; length != blocks.end(); ++length) *length = ceil_div(*length, size);
  const Value& layout = options.layout;
  if (layout->rank() < 2 ||
      (at_least(size_of(layout, -2), blocks.end()[-2]) & at_least(size_of(layout, -1), blocks.back()))
          .never()) {
    refuse("the layout has the shape {}, but {} queries and {} keys make {} x {} blocks of {}", layout->shape,
           scores.end()[-2], scores.back(), blocks.end()[-2], blocks.back(), size);
  }
  // A larger one serves shorter inputs, so that one constant covers a dynamic length.
  return fitted("the layout", narrow(narrow(layout, -2, 0, blocks.end()[-2]), -1, 0, blocks.back()), blocks);
}

// `inputs` holds q, k and v with four axes, and any offsets.
Value attend(ir::op::Attention op, std::vector<Value> inputs, const Shape& scores,
             const AttentionOptions& options) {
  const Size width = size_of(inputs[0], -1);
  if (!options.scale && !width.is_constant())
    refuse("the head size {} is dynamic; make it static or give a scale", width);
  op.scale = options.scale ? *options.scale : 1 / std::sqrt(static_cast<double>(width.constant()));
  op.band = options.band;
  if (options.layout) {
    inputs.push_back(layout_for(options, scores));
    op.block_size = options.block_size;
  }
  op.score = score_function(options, scores, inputs);
  return ir::attention(std::move(op), std::move(inputs));
}

void check_operands(const Value& q, const Value& k, const Value& v, int token_axis) {
  if (!is_float(q->dtype) || k->dtype != q->dtype || v->dtype != q->dtype)
    refuse("q, k and v are {}, {} and {}; they must be floats of one type", q->dtype, k->dtype, v->dtype);
  if (equal(size_of(q, -1), size_of(k, -1)).never())
    refuse("q and k have the shapes {} and {}; their head sizes must agree", q->shape, k->shape);
  if (equal(size_of(k, token_axis), size_of(v, token_axis)).never())
    refuse("k and v have the shapes {} and {}; their lengths must agree", k->shape, v->shape);
}

}  // namespace

Value dense_attention(const Value& q, const Value& k, const Value& v, const AttentionOptions& options) {
  check_operands(q, k, v, -2);
  const Size &queries = size_of(q, -2), &keys = size_of(k, -2);
  const Value all_keys = with_heads_of(q, conform(k, k->rank() - 1, size_of(q, -1)));
  const Value all_values = with_heads_of(q, conform(v, axis_of(v, -2), keys));
  const Shape batch = common_shape(leading(q, 2), common_shape(leading(all_keys, 2), leading(all_values, 2)));
  const auto arranged = [&](const Value& x) { return with_four_axes(with_batch(x, batch)); };
  const Value result = attend({}, {arranged(q), arranged(all_keys), arranged(all_values)},
                              joined(batch, {queries, keys}), options);
  return ir::reshape(result, joined(batch, {queries, size_of(v, -1)}));
}

Value scaled_attention(const Value& q, const Value& k, const Value& v, const Value& mask, bool causal,
                       std::optional<double> scale) {
  AttentionOptions options{.band = {.after = causal ? 0 : ir::Band::kAll}, .scale = scale};
  if (mask) (is_float(mask->dtype) ? options.bias : options.mask) = mask;
  return dense_attention(q, k, v, options);
}

Value packed_attention(const Value& q, const Value& k, const Value& v, const Packing& packing,
                       const AttentionOptions& options) {
  if (q->rank() != 3 || k->rank() != 3 || v->rank() != 3) {
    refuse("with offsets, q, k and v must be [tokens, heads, size], but they are {}, {} and {}", q->shape,
           k->shape, v->shape);
  }
  check_operands(q, k, v, 0);
  if (!packing.key_offsets && equal(q->shape[0], k->shape[0]).never())
    refuse("q has {} tokens and k has {}; give kv_offsets for the keys", q->shape[0], k->shape[0]);
  const Value keys = packing.key_offsets ? k : conform(k, 0, q->shape[0]);
  Shape longest =
      packing.longest ? Shape{*packing.longest, *packing.longest} : Shape{q->shape[0], keys->shape[0]};
  // Their tensors index places within a sequence, so their shapes bound the lengths too.
  for (const Value& x : {options.mask, options.bias}) {
    for (int side = 0; x && side < 2; ++side) {
      if (x->rank() >= 2 - side && size_of(x, side - 2) != 1)
        longest[side] = min(longest[side], size_of(x, side - 2));
    }
  }
  for (int side = 0; options.layout && options.layout->rank() >= 2 && side < 2; ++side)
    longest[side] = min(longest[side], size_of(options.layout, side - 2) * options.block_size);
  AttentionOptions cut = options;
  for (Value* x : {&cut.mask, &cut.bias}) {
    for (int side = 0; *x && side < 2; ++side) {
      if ((*x)->rank() >= 2 - side && size_of(*x, side - 2) != 1)
        *x = ir::slice(*x, side - 2, 0, longest[side]);
    }
  }

  const Value query_offsets = checked_offsets(packing.offsets, q->shape[0], longest[0]);
  const Value key_offsets = checked_offsets(packing.key_offsets ? packing.key_offsets : packing.offsets,
                                            keys->shape[0], longest[1]);
  if (equal(query_offsets->shape[0], key_offsets->shape[0]).never())
    refuse("there are {} offsets and {} kv_offsets; they must be as many", query_offsets->shape[0],
           key_offsets->shape[0]);
  const Value queries = unsqueeze(transpose(q, 0, 1), 0);
  const auto arranged = [&](const Value& x) {
    const Value heads = with_heads_of(queries, unsqueeze(transpose(x, 0, 1), 0));
    return broadcast_to(heads, {1, q->shape[1], keys->shape[0], x->shape[2]});
  };
  const Value result =
      attend({.longest = longest},
             {queries, arranged(conform(keys, 2, q->shape[2])), arranged(conform(v, 0, keys->shape[0])),
              query_offsets, conform(key_offsets, query_offsets->shape)},
             {query_offsets->shape[0] - 1, q->shape[1], longest[0], longest[1]}, cut);
  return transpose(squeeze(result, {0}), 0, 1);
}

}  // namespace ingot::importer
