// Attention and rotary embeddings.
#include <cmath>

#include "import/onnx/table.h"

namespace ingot::importer::onnx {
namespace {

// [batch, length, heads * size] or [batch, heads, length, size], as the second.
Value by_head(Op op, const Value& x, std::string_view heads) {
  if (x->rank() != 3) return with_rank(x, 4);
  return transpose(unflatten(x, 2, {op.positive(heads), -1}), 1, 2);
}

Value laid_out_as(const Value& given, const Value& y) {
  return given->rank() == 3 ? flatten(transpose(y, 1, 2), 2, 3) : y;
}

void hide_unless(AttentionOptions& options, const Term& visible) {
  options.mask = build(options.mask ? call(Fn::And, {options.mask, visible}) : visible);
}

// `first` is the place of the first query among the keys.
void hide_outside(AttentionOptions& options, const ir::Band& band, const Term& first, const Size& queries,
                  const Size& keys) {
  const Term place = Term(along(ir::iota(queries), 0, 2)) + first, key = ir::iota(keys);
  if (band.before != ir::Band::kAll) hide_unless(options, is_at_most(place - Size(band.before), key));
  if (band.after != ir::Band::kAll) hide_unless(options, is_at_most(key, place + Size(band.after)));
}

ir::Band band_of(Op op) {
  const ir::Band band{op.integer("left_window_size", -1), op.integer("right_window_size", -1)};
  if (band.before < -1 || band.after < -1)
    refuse("the window is {} to {}; a side is at least -1", band.before, band.after);
  return {band.before, op.flag("is_causal") ? 0 : band.after};
}

// With `as_masks` it has no band.
AttentionOptions options_of(Op op, const Size& queries, const Size& keys, bool as_masks) {
  AttentionOptions options{.scale = op.attribute("scale").optional_number()};
  if (op.number("softcap", 0) != 0) options.softcap = op.number("softcap", 0);
  if (Value mask = op.optional(3)) {
    const bool is_bool = mask->dtype == DType::Bool;
    if (!is_bool && !is_float(mask->dtype)) mask = ir::cast(mask, op.x()->dtype);
    (is_bool ? options.mask : options.bias) =
        padded(mask, {0, max(keys - size_of(mask, -1), 0)}, is_bool ? 0 : -kInfinity);
  }
  const ir::Band band = band_of(op);
  const Size past = op.has(4) ? size_of(op[4], 2) : 0;
  if (op.has(6)) {
    const Term real = along(op[6], 0, 4);
    hide_outside(options, band, real - queries, queries, keys);
    hide_unless(options, is_less(ir::iota(keys), real));
  } else if (!as_masks && (past == 0 || past == keys - queries)) {
    options.band = {band.before, band.after, past != 0 && !band.is_open()};
  } else {
    hide_outside(options, band, past, queries, keys);
  }
  return options;
}

// The scores, as far as qk_matmul_output_mode asks. They are computed a second time, since attention keeps
// none.
Value scores_of(Op op, const Value& q, const Value& k) {
  const int64_t stage = op.integer("qk_matmul_output_mode", 0);
  if (stage < 0 || stage > 3) refuse("qk_matmul_output_mode is {}; it must be 0 to 3", stage);
  const AttentionOptions options = options_of(op, q->shape[2], k->shape[2], true);
  const DType dtype = ir::computed_as(q->dtype);
  const Value shared = repeat_each(k, 1, floor_div(q->shape[1], k->shape[1]));
  Term score = stored_as(matrix_product(q, transpose(shared, 2, 3)), dtype);
  score =
      score * (options.scale ? *options.scale : 1 / std::sqrt(static_cast<double>(q->shape[3].constant())));
  if (stage >= 1 && options.softcap) score = call(Fn::Tanh, {score / *options.softcap}) * *options.softcap;
  if (stage >= 2 && options.bias) score = score + options.bias;
  if (stage >= 2 && options.mask) score = where(options.mask, score, -kInfinity);
  if (stage < 3) return build(score, q->dtype);
  const Value masked = build(score);
  const Term sees_nothing = is_equal(reduce_over(Reduction::Max, masked, {3}, true), -kInfinity);
  return build(where(sees_nothing, 0, softmax(NormKind::Softmax, masked, 3)), q->dtype);
}

std::vector<Value> attention_of(Op op) {
  op.check_precision("softmax_precision");
  if (op.has(4) != op.has(5) || (op.has(4) && op.has(6)))
    refuse("past_key and past_value must come together, and without nonpad_kv_seqlen");
  const Value q = by_head(op, op[0], "q_num_heads");
  Value k = by_head(op, op[1], "kv_num_heads"), v = by_head(op, op[2], "kv_num_heads");
  if (op.has(4)) k = concatenate({op[4], k}, 2), v = concatenate({op[5], v}, 2);
  const Value y =
      dense_attention(q, k, ir::cast(v, q->dtype), options_of(op, q->shape[2], k->shape[2], false));
  return {laid_out_as(op.x(), y), k, v, op.wants(3) ? scores_of(op, q, k) : nullptr};
}

Value rotary_embedding(Op op) {
  const Value x = by_head(op, op.x(), "num_heads");
  const Size &size = x->shape[3], given = op.integer("rotary_embedding_dim", 0),
             rotated = given == 0 ? size : given;
  const Size half = floor_div(rotated, 2);
  const auto table = [&](const Value& cache) {
    const Value rows = op.has(3) ? ir::gather(with_rank(cache, 2), {op[3]}, false) : cache;
    return Term(unsqueeze(conform(with_rank(rows, 3), 2, half), 1));
  };
  const Term cosine = table(op[1]), sine = table(op[2]);
  const bool interleaved = op.flag("interleaved");
  const int pair = interleaved ? 4 : 3;
  const Value pairs = unflatten(narrow(x, 3, 0, rotated), 3, interleaved ? Shape{half, 2} : Shape{2, half});
  const Term real = select(pairs, pair, 0), imaginary = select(pairs, pair, 1);
  Value y = flatten(
      stack({build(cosine * real - sine * imaginary), build(sine * real + cosine * imaginary)}, pair), 3, 4);
  if (rotated != size) y = concatenate({y, narrow(x, 3, rotated, size - rotated)}, 3);
  return laid_out_as(op.x(), y);
}

}  // namespace

Table attention_rows() {
  return {
      {"Attention",
       "is_causal kv_num_heads left_window_size q_num_heads qk_matmul_output_mode right_window_size scale "
       "softcap softmax_precision",
       attention_of},
      {"RotaryEmbedding", "interleaved num_heads rotary_embedding_dim", rotary_embedding},
  };
}

}  // namespace ingot::importer::onnx
