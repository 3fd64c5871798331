// Operators that read or write by indices. Those may count from the end.
#include "import/onnx/table.h"

namespace ingot::importer::onnx {
namespace {

Value gather_of(Op op) {
  const int axis = op.axis(0);
  if (const std::optional<Number> known = op.known(1); known && !is_float(op[1]->dtype)) {
    Value picked = select(op.x(), axis, std::get<Size>(*known));
    for (int i = 0; i < op[1]->rank(); ++i) picked = unsqueeze(picked, axis);
    return picked;
  }
  std::vector<Value> indices(axis);
  indices.push_back(op[1]);
  return index(op.x(), indices);
}

// One tensor for each coordinate, which the last axis holds.
std::vector<Value> coordinates(const Value& indices) {
  const Size& count = size_of(indices, -1);
  if (!count.is_constant() || count == 0)
    refuse("the indices {} must end in a fixed, positive size", indices->shape);
  std::vector<Value> all;
  for (int64_t i = 0; i < count.constant(); ++i) all.push_back(select(indices, -1, i));
  return all;
}

Value gather_nd(Op op) {
  std::vector<Value> indices = coordinates(op[1]);
  const Value first = indices[0];
  const int64_t batch = op.integer("batch_dims", 0);
  if (batch < 0 || batch > first->rank())
    refuse("batch_dims is {}, but the indices are {}", batch, op[1]->shape);
  for (int axis = 0; axis < batch; ++axis) {
    require_equal(size_of(op.x(), axis), first->shape[axis]);
    indices.insert(indices.begin() + axis, positions(first, axis));
  }
  return ir::gather(op.x(), indices, true);
}

// `scatter` merges updates into a tensor.
Value scattered(Op op, const std::function<Value(const Value&, const Value&, Merge)>& scatter) {
  const std::string_view reduction = op.choice("reduction", {"none", "add", "mul", "min", "max", "mean"});
  if (reduction == "none") return scatter(op.x(), op[2], Merge::Assign);
  if (reduction == "add" || reduction == "mul")
    return scatter(op.x(), op[2], reduction == "add" ? Merge::Sum : Merge::Product);
  if (reduction != "mean") return scatter(op.x(), op[2], reduction == "min" ? Merge::Min : Merge::Max);
  const DType dtype = op.x()->dtype, wide = is_float(dtype) ? ir::computed_as(dtype) : DType::I64;
  const Value sums = scatter(ir::cast(op.x(), wide), ir::cast(op[2], wide), Merge::Sum);
  const Value counts =
      scatter(ir::full(op.x()->shape, Size(1), wide), ir::full(op[2]->shape, Size(1), wide), Merge::Sum);
  return build(call(is_float(dtype) ? Fn::Div : Fn::FloorDiv, {sums, counts}), dtype);
}

Value scatter_elements_of(Op op) {
  return scattered(op, [&](const Value& x, const Value& updates, Merge merge) {
    return scatter_elements(x, op.axis(0), op[1], updates, merge, true);
  });
}

Value scatter_nd(Op op) {
  return scattered(op, [&](const Value& x, const Value& updates, Merge merge) {
    return index_put(x, coordinates(op[1]), updates, merge);
  });
}

Value tensor_scatter(Op op) {
  const int axis = op.axis(-2);
  if (axis == 0) refuse("axis 0 is the batch; give another");
  const Value cache = move_axis(op.x(), axis, 1),
              update = move_axis(with_rank(op[1], cache->rank()), axis, 1);
  Term places = along(ir::iota(update->shape[1]), 1, 2);
  if (op.has(2)) places = places + along(op[2], 0, 2);
  if (op.choice("mode", {"linear", "circular"}) == "circular")
    places = call(Fn::Remainder, {places, cache->shape[1]});
  const Value rows = along(ir::iota(cache->shape[0]), 0, 2);
  return move_axis(index_put(cache, {rows, build(places)}, update, Merge::Assign), 1, axis);
}

Term one_hot_of(Op op) {
  const Elements given = op.elements(1);
  const auto depth = given.size() == 1 ? compute(Fn::Cast, DType::I64, given) : std::nullopt;
  if (!depth) refuse("the depth must be one number");
  const Size& count = std::get<Size>(*depth);
  const int axis = ir::resolve_axis(op.integer("axis", -1), op.x()->rank() + 1);
  const Term index = as_type(unsqueeze(op.x(), axis), DType::I64);
  const Term classes = where(is_less(index, 0), index + count, index);
  const Value values = conform(op[2], {2});
  return where(is_equal(classes, along(ir::iota(count), axis, op.x()->rank() + 1)), select(values, 0, 1),
               select(values, 0, 0));
}

Value trilu(Op op) {
  const bool upper = op.flag("upper", true);
  const std::optional<Number> known = op.has(1) ? op.known(1) : Number(Size(0));
  if (const auto diagonal = known ? as_whole(*known) : std::nullopt)
    return triangle(op.x(), *diagonal, upper);
  const Term above = Term(positions(op.x(), -1)) - positions(op.x(), -2), diagonal = reshape_to(op[1], {});
  return build(
      where(upper ? is_at_most(diagonal, above) : is_at_most(above, diagonal), op.x(), Term::boolean(false)));
}

Value reverse_sequence(Op op) {
  const Value& x = with_rank(op.x(), 2, true);
  const int time = op.flag("time_axis") ? 1 : 0;
  if (op.flag("batch_axis", true) == (time == 1)) refuse("batch_axis and time_axis are both {}", time);
  const Term step = along(ir::iota(x->shape[time]), time, 2);
  const Term length = along(conform(op[1], {x->shape[1 - time]}), 1 - time, 2);
  std::vector<Value> indices(2, along(ir::iota(x->shape[1 - time]), 1 - time, 2));
  indices[time] = build(where(is_less(step, length), length - 1 - step, step));
  return ir::gather(x, indices, false);
}

// `sorted` only permits any order.
std::vector<Value> top_k(Op op) {
  const int axis = op.axis(-1);
  const Value order = sorted_positions(op.x(), axis, op.flag("largest", true), op.size(1));
  return {gather_elements(op.x(), axis, order), order};
}

Value nonzero_of(Op op) {
  if (op.x()->rank() > 0) return transpose(nonzero(op.x()), 0, 1);
  return ir::slice(transpose(nonzero(unsqueeze(op.x(), 0)), 0, 1), 0, 0, 0);
}

Value compress(Op op) {
  const Value kept = nonzero(with_rank(op[1], 1));
  return op.has("axis") ? index_select(op.x(), op.axis(0), kept)
                        : index_select(flatten(op.x(), 0, -1), 0, kept);
}

}  // namespace

Table indexing_rows() {
  return {
      {"Gather", "axis", gather_of},
      {"GatherElements", "axis", [](Op op) { return gather_elements(op.x(), op.axis(0), op[1], true); }},
      {"GatherND", "batch_dims", gather_nd},
      {"ScatterElements", "axis reduction", scatter_elements_of},
      {"ScatterND", "reduction", scatter_nd},
      {"TensorScatter", "axis mode", tensor_scatter},
      {"OneHot", "axis", one_hot_of},
      {"Trilu", "upper", trilu},
      {"ReverseSequence", "batch_axis time_axis", reverse_sequence},
      {"TopK", "axis largest sorted", top_k},
      {"NonZero", "", nonzero_of},
      {"Compress", "axis", compress},
  };
}

}  // namespace ingot::importer::onnx
