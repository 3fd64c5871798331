// Composites that write by indices. Each result finds its own updates, so that kernels need no atomics. Where
// the updates are many, their indices are sorted first.
#include <algorithm>

#include "import/composites/indexing.h"

namespace ingot::importer {
namespace {

// A long sort takes a pass for each byte of its keys. Rows out of range only have to stay outside the others.
Value sort_keys(const Value& rows, const Size& count) {
  if (rows->shape[1].max() <= 512 || count.max() >= INT32_MAX) return rows;
  return build(minimum(maximum(rows, -1), Size(count.max())),
               count.max() < INT16_MAX ? DType::I16 : DType::I32);
}

// Whether all results can look at all indices in less time than the launches of a sort would take.
bool has_few_updates(const Value& data, const Size& updates) {
  constexpr int64_t kAlwaysFew = 256, kMostUpdates = 4096;
  constexpr double kMostPairs = 0x1p32;  // of a result and an index; a warp tries 256 x 32 at a time
  const Size results = product(data->shape);
  if (is_counted(Scope::graph(), results) || is_counted(Scope::graph(), updates)) return false;
  return updates.max() <= kAlwaysFew ||
         (updates.max() <= kMostUpdates &&
          static_cast<double>(results.max()) * static_cast<double>(updates.max()) <= kMostPairs);
}

// Data is [batch, rows, width], updates are [batch, n, width], and the indices, one [batch, n] for each of
// the sides that make up the rows, say where each update goes.
Value scatter_rows(const ir::op::Scatter& op, const Value& data, const Value& updates,
                   std::vector<Value> indices) {
  const Value values = ir::cast(updates, data->dtype);
  const bool is_direct =
      !indices.empty() && product(data->shape) != 0 && has_few_updates(data, updates->shape[1]);
  // Integers have no NaN to show a fault by.
  for (size_t i = 0; i < indices.size() && !(is_direct && is_float(data->dtype)); ++i)
    indices[i] = checked_indices(indices[i], op.sides[i], op.wrap_negative);
  if (is_direct) return ir::scatter(op, data, values, indices);
  Term row = ir::full({updates->shape[0], updates->shape[1]}, Size(0), DType::I64);
  for (size_t i = 0; i < indices.size(); ++i) row = i == 0 ? indices[i] : row * op.sides[i] + indices[i];
  const Value rows = build(row),
              order = sorted_positions(sort_keys(rows, data->shape[1]), 1, false, rows->shape[1]);
  return ir::scatter({op.kind}, data, values, {gather_elements(rows, 1, order), order});
}

// Permuted, with each group of axes as one.
Value merged(const Value& x, const std::vector<Axes>& groups) {
  Axes order;
  Shape shape;
  for (const Axes& group : groups) {
    shape.emplace_back(1);
    for (const int axis : group) shape.back() = shape.back() * x->shape[axis];
    order.insert(order.end(), group.begin(), group.end());
  }
  return ir::reshape(ir::permute(x, order), shape);
}

// The result of a scatter into `x` in this order of its axes, in x's own shape.
Value restored(const Value& result, const Value& x, const Axes& order) {
  return ir::permute(ir::reshape(result, ir::permute(x, order)->shape), ir::inverse(order));
}

// Null unless x is state, which can then be written in place.
Value overwritten_state(const Value& x, int axis, const Value& indices, const Value& updates,
                        bool wrap_negative) {
  const ir::Graph& graph = Scope::graph();
  const Size count = product(indices->shape);
  if (std::ranges::find(graph.states, x, &ir::State::now) == graph.states.end() || !is_float(x->dtype) ||
      product(x->shape).min() == 0 || is_counted(graph, count))
    return nullptr;
  Shape shape = x->shape;
  shape[axis] = count;
  return ir::overwrite({axis, wrap_negative}, x, ir::cast(ir::reshape(updates, shape), x->dtype),
                       ir::reshape(indices, {count}));
}

}  // namespace

Value sorted_positions(const Value& x, int axis, bool descending, const Size& count) {
  const Size& length = size_of(x, axis);
  require(at_least(count, 0) & at_most(count, length),
          formatted("0 <= {} <= {} to take that many", count, length));
  if (length != 1) return ir::sort(x, axis, descending, count);
  return ir::slice(ir::full(x->shape, Size(0), DType::I64), axis, 0, count);
}

Value scatter_elements(const Value& x, int axis, const Value& indices, const Value& updates, Merge merge,
                       bool wrap_negative) {
  if (product(indices->shape) == 0) return x;
  if (x->rank() == 0 || indices->rank() == 0) {
    const auto vector = [](const Value& y) { return y->rank() == 0 ? unsqueeze(y, 0) : y; };
    return ir::reshape(scatter_elements(vector(x), 0, vector(indices), vector(updates), merge, wrap_negative),
                       x->shape);
  }
  if (x->rank() != indices->rank() || (updates->rank() != 0 && updates->rank() != x->rank()))
    refuse("cannot scatter {} into {} by {}", updates->shape, x->shape, indices->shape);
  axis = axis_of(x, axis);
  Value own = updates->rank() == 0 ? ir::broadcast(updates, indices->shape) : updates, distinct = indices;
  Axes batch, width;
  for (int i = 0; i < x->rank(); ++i) {
    own = narrow(own, i, 0, indices->shape[i]);
    if (i == axis) continue;
    if (indices->shape[i] != x->shape[i]) {
      const Value part =
          scatter_elements(narrow(x, i, 0, indices->shape[i]), axis, indices, updates, merge, wrap_negative);
      return replace_slice(x, part, i, 0, indices->shape[i], 1);
    }
    // Indices that were expanded along an axis move whole rows, and are sorted once.
    const bool is_repeated = indices->is<ir::op::Broadcast>() && indices->inputs[0]->shape[i] == 1;
    (is_repeated ? width : batch).push_back(i);
  }
  if (!width.empty()) {
    Shape shape = indices->shape;
    for (const int i : width) shape[i] = 1;
    distinct = ir::broadcast(indices->inputs[0], shape);
  }
  const std::vector<Axes> groups{batch, {axis}, width};
  const Value rows = flatten(merged(distinct, groups), 1, 2);
  batch.push_back(axis);
  batch.insert(batch.end(), width.begin(), width.end());
  return restored(
      scatter_rows({merge, {x->shape[axis]}, wrap_negative}, merged(x, groups), merged(own, groups), {rows}),
      x, batch);
}

Value index_copy(const Value& x, int axis, const Value& indices, const Value& updates) {
  if (x->rank() == 0) return ir::reshape(index_copy(unsqueeze(x, 0), 0, indices, updates), {});
  axis = axis_of(x, axis);
  Shape shape = x->shape;
  shape[axis] = product(indices->shape);
  const Value slices = conform(updates->rank() == 0 ? unsqueeze(updates, 0) : updates, shape);
  if (Value state = overwritten_state(x, axis, indices, slices, false)) return state;
  const Value spread = broadcast_to(along(ir::reshape(indices, {shape[axis]}), axis, x->rank()), shape);
  return scatter_elements(x, axis, spread, slices, Merge::Assign, false);
}

Value index_put(const Value& x, const std::vector<Value>& indices, const Value& updates, Merge merge) {
  const bool by_one_mask = indices.size() == 1 && indices[0] && is_mask(indices[0]);
  if (by_one_mask && merge == Merge::Assign && product(updates->shape) == 1) {
    Shape shape = x->shape;
    std::fill(shape.begin() + std::min(indices[0]->rank(), x->rank()), shape.end(), 1);
    const Value mask = reshape_to(indices[0], shape);
    return build(where(mask, ir::cast(ir::reshape(updates, {}), x->dtype), x), x->dtype);
  }

  const Indexing indexing = indexing_of(x, indices);
  const int count = static_cast<int>(indexing.indices.size()), rank = static_cast<int>(indexing.shape.size());
  const Value data = ir::permute(x, indexing.order);
  const Shape rest(data->shape.begin() + count, data->shape.end());
  Shape shape = rest;
  shape.insert(shape.begin() + indexing.place, indexing.shape.begin(), indexing.shape.end());
  if (product(shape) == 0) return x;
  Value own = updates;
  while (own->rank() > std::ssize(shape) && own->shape[0] == 1) own = squeeze(own, {0});
  own = broadcast_to(own, shape);
  if (count == 1 && merge == Merge::Assign && indexing.place == indexing.order[0]) {
    if (Value state = overwritten_state(x, indexing.place, indexing.indices[0], own, true)) return state;
  }
  for (int i = 0; i < rank; ++i) own = move_axis(own, indexing.place + i, i);

  const Shape sides(data->shape.begin(), data->shape.begin() + count);
  const Size updated = product(indexing.shape);
  const auto flat = [&](const Value& index) { return ir::reshape(index, {1, updated}); };
  const Value result =
      scatter_rows({merge, sides, true}, ir::reshape(data, {1, product(sides), product(rest)}),
                   ir::reshape(own, {1, updated, product(rest)}), transformed(indexing.indices, flat));
  return restored(result, x, indexing.order);
}

}  // namespace ingot::importer
