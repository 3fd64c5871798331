// Reading, writing and ordering by indices.
#include <bit>
#include <map>

#include "import/aten/table.h"
#include "import/composites/indexing.h"

namespace ingot::importer {
namespace {

Value as_vector(const Value& x) { return x->rank() == 0 ? unsqueeze(x, 0) : x; }

Value gather(Op op) {
  const Value& indices = op["index"].tensor();
  if (product(indices->shape) == 0) return ir::full(indices->shape, Size(0), op.x()->dtype);
  return ir::reshape(gather_elements(as_vector(op.x()), dim(op), as_vector(indices)), indices->shape);
}

std::vector<Value> sorted(const Value& x, int axis, bool descending, const std::optional<Size>& count) {
  if (x->rank() == 0) return {x, ir::full({}, Size(0), DType::I64)};
  const Value order = sorted_positions(x, axis, descending, count.value_or(size_of(x, axis)));
  return {
      product(x->shape) == 0 ? ir::full(order->shape, Size(0), x->dtype) : gather_elements(x, axis, order),
      order};
}

std::vector<Value> sort(Op op) { return sorted(op.x(), dim(op), op["descending"].flag(), {}); }

std::vector<Value> kth_value(Op op) {
  std::vector<Value> results = sorted(op.x(), dim(op), false, op["k"].size());
  for (Value& x : results) {
    if (x->rank() > 0) x = op["keepdim"].flag() ? narrow(x, dim(op), -1, 1) : select(x, dim(op), -1);
  }
  return results;
}

Merge merge_named(const Argument& name) {
  static const std::map<std::string, Merge> kMerges{
      {"add", Merge::Sum},      {"sum", Merge::Sum},  {"mean", Merge::Sum}, {"multiply", Merge::Product},
      {"prod", Merge::Product}, {"amin", Merge::Min}, {"amax", Merge::Max}};
  if (name.is_none()) return Merge::Assign;
  if (!kMerges.contains(name.text())) refuse("the reduction '{}' is unknown", name.text());
  return kMerges.at(name.text());
}

Value scatter(Op op, Merge merge) {
  const Value updates = op["src"].is_none() ? build(op["value"].term(), op.x()->dtype) : op["src"].tensor();
  return scatter_elements(op.x(), dim(op), op["index"].tensor(), updates, merge, false);
}

// scatter_reduce and index_reduce, where x may be left out of the places that get updates.
Value scatter_reduce(Op op, const Value& indices, const Value& updates) {
  const auto into = [&](const Value& x, const Value& values, Merge merge) {
    return scatter_elements(x, dim(op), indices, values, merge, false);
  };
  const bool includes_self = op["include_self"].flag();
  // Any of its updates serves as the start of a minimum or a maximum.
  const Merge merge = merge_named(op["reduce"]);
  const Value start =
      merge >= Merge::Min ? updates : ir::full({}, Size(merge == Merge::Product ? 1 : 0), op.x()->dtype);
  const Value base = includes_self ? op.x() : into(op.x(), start, Merge::Assign);
  if (op["reduce"].text() != "mean") return into(base, updates, merge);
  const Term sum = into(ir::cast(base, ir::computed_as(base->dtype)), updates, merge);
  const Value none = ir::full(base->shape, Size(includes_self ? 1 : 0), DType::I64);
  const Term count = maximum(into(none, ir::full({}, Size(1), DType::I64), Merge::Sum), 1);
  return build(is_float(base->dtype) ? sum / count : call(Fn::FloorDiv, {sum, count}), base->dtype);
}

// The vector of index_add and its kin, as an index for each element of `source`.
Value spread_index(Op op) {
  const Value source = as_vector(op["source"].tensor());
  return broadcast_to(along(op["index"].tensor(), dim(op), source->rank()), source->shape);
}

Value index_add(Op op) {
  const Value& source = op["source"].tensor();
  const Value scaled =
      op["alpha"].number() == 1 ? source : build(source * op["alpha"].term(), ir::computed_as(source->dtype));
  return scatter_elements(op.x(), dim(op), spread_index(op), scaled, Merge::Sum, false);
}

Value masked_scatter(Op op) {
  const Shape shape = common_shape(op.x()->shape, op["mask"].tensor()->shape);
  const Value mask = broadcast_to(op["mask"].tensor(), shape), source = flatten(op["source"].tensor(), 0, -1);
  const Value count = ir::reshape(running(Reduction::Sum, flatten(mask, 0, -1), 0), shape);
  const Value place = build(where(mask, where(is_at_most(count, source->shape[0]), count - Term(1), -1), 0));
  return build(where(mask, ir::gather(never_empty(source, 0), {place}, false), op.x()));
}

Value masked_select(Op op) {
  const Shape shape = common_shape(op.x()->shape, op["mask"].tensor()->shape);
  const auto flat = [&](const Value& x) { return flatten(broadcast_to(x, shape), 0, -1); };
  return index(flat(op.x()), {flat(op["mask"].tensor())});
}

// Each element's index, as often as it says.
Value repeat_indices(Op op) {
  if (op["output_size"].is_none()) refuse("the size of the result has no bound; pass output_size");
  const Value ends = running(Reduction::Sum, flatten(op.x(), 0, -1), 0);
  const Size total = op["output_size"].size();
  const Value sum = reduce_over(Reduction::Sum, op.x(), all_axes(op.x()), false);
  Scope::graph().checks.push_back(
      ir::checked(build(is_equal(sum, total)), "the repeats do not add up to output_size"));
  return ir::cast(ir::search(ends, ir::iota(total)), op.x()->dtype);
}

std::vector<Value> embedding_bag(Op op) {
  const Value indices = op["indices"].tensor();
  const Size tokens = size_of(indices, 0);
  Value offsets = op["offsets"].tensor();
  if (!op["include_last_offset"].flag())
    offsets = ir::concat({offsets, ir::full({1}, tokens, offsets->dtype)}, 0);
  const DType dtype = op.x()->dtype, wide = ir::computed_as(dtype);
  const int64_t mode = op["mode"].integer();  // sum, mean, maximum
  const Size padding = op["padding_idx"].optional_size().value_or(-1);
  const bool wraps =
      op.name.starts_with("aten.embedding_bag") && padding.max() < 0 && !op["padding_idx"].is_none();
  const Term is_real = unsqueeze(build(is_unequal(indices, wraps ? padding + op.x()->shape[0] : padding)), 1);

  Term rows = ir::gather(op.x(), {indices}, false);
  const Value weights = op["per_sample_weights"].tensor_or_null();
  if (weights) rows = rows * unsqueeze(weights, 1);
  rows = where(is_real, rows, mode == 2 ? -kInfinity : 0);
  const Term pooled = stored_as(pool_sequences(mode == 2 ? Reduction::Max : Reduction::Sum,
                                               build(rows, weights ? wide : dtype), offsets),
                                wide);
  const Term count = pool_sequences(Reduction::Sum, build(is_real, wide), offsets);
  const Term result = mode == 0 ? pooled : where(is_equal(count, 0), 0, mode == 1 ? pooled / count : pooled);
  return {build(result, dtype), nullptr, nullptr, nullptr};
}

// How many boundaries lie below each value, by a binary search that is unrolled over their bound.
Value count_below(Op op, Value boundaries, const Term& given) {
  if (!op["sorter"].is_none()) boundaries = gather_elements(boundaries, -1, op["sorter"].tensor());
  const bool right = op["right"].flag() || (!op["side"].is_none() && op["side"].text() == "right");
  const Value values = build(given);
  const Size length = size_of(boundaries, -1);
  boundaries = never_empty(boundaries, boundaries->rank() - 1);
  Value count = ir::full(values->shape, Size(0), DType::I64);
  for (auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(length.max()))); step > 0;
       step /= 2) {
    const Term next = count + Term(Size(step));
    const Value at = build(maximum(minimum(next, length) - 1, 0));
    const Term boundary =
        boundaries->rank() == 1 ? ir::gather(boundaries, {at}, false) : gather_elements(boundaries, -1, at);
    const Term is_past = right ? is_less(given, boundary) : is_at_most(given, boundary);
    count = build(where(call(Fn::Or, {is_past, is_less(length, next)}), count, next));
  }
  return ir::cast(count, op["out_int32"].flag() ? DType::I32 : DType::I64);
}

}  // namespace

Table indexing_rows() {
  return {
      {"embedding", [](Op op) { return ir::gather(op.x(), {op["indices"].tensor()}, false); }},
      {"embedding_bag embedding_bag.padding_idx _embedding_bag _embedding_bag_forward_only", embedding_bag},
      {"index.Tensor _unsafe_index.Tensor", [](Op op) { return index(op.x(), op["indices"].tensors()); }},
      {"index_select",
       [](Op op) {
         const Value picked = index_select(as_vector(op.x()), dim(op), op["index"].tensor());
         return op.x()->rank() == 0 ? reshape_to(picked, {}) : picked;
       }},
      {"gather", gather},
      {"one_hot", [](Op op) { return one_hot(op.x(), op["num_classes"].size()); }},
      {"unfold",
       [](Op op) {
         const Value windows =
             unfold(as_vector(op.x()), op[1].axis(), op["size"].integer(), op["step"].integer());
         return op.x()->rank() == 0 ? select(windows, 0, 0) : windows;
       }},
      {"diagonal",
       [](Op op) { return diagonal(op.x(), op["offset"].integer(), op[2].axis(), op[3].axis()); }},
      {"repeat_interleave.Tensor", repeat_indices},

      {"index_put _unsafe_index_put",
       [](Op op) {
         return index_put(op.x(), op["indices"].tensors(), op["values"].tensor(),
                          op["accumulate"].flag() ? Merge::Sum : Merge::Assign);
       }},
      {"scatter.src scatter.value scatter.reduce scatter.value_reduce",
       [](Op op) { return scatter(op, merge_named(op["reduce"])); }},
      {"scatter_add", [](Op op) { return scatter(op, Merge::Sum); }},
      {"scatter_reduce.two",
       [](Op op) { return scatter_reduce(op, op["index"].tensor(), op["src"].tensor()); }},
      {"index_reduce", [](Op op) { return scatter_reduce(op, spread_index(op), op["source"].tensor()); }},
      {"index_add", index_add},
      {"index_copy",
       [](Op op) { return index_copy(op.x(), dim(op), op["index"].tensor(), op["source"].tensor()); }},
      {"masked_scatter", masked_scatter},

      {"sort sort.stable", sort},
      {"argsort argsort.stable", [](Op op) { return sort(op)[1]; }},
      {"topk", [](Op op) { return sorted(op.x(), dim(op), op["largest"].flag(), op["k"].size()); }},
      {"kthvalue", kth_value},
      {"searchsorted.Tensor searchsorted.Scalar",
       [](Op op) { return count_below(op, op.x(), op[1].term()); }},
      {"bucketize.Tensor bucketize.Scalar",
       [](Op op) { return count_below(op, op[1].tensor(), op[0].term()); }},

      {"nonzero", [](Op op) { return nonzero(op.x()); }},
      {"masked_select", masked_select},
  };
}

}  // namespace ingot::importer
