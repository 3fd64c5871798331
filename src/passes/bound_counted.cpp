// Replaces the sizes that depend on the data by their bounds. The real elements of every tensor then come
// first along each axis, and whatever works across such an axis masks the rest.
#include <algorithm>
#include <limits>
#include <unordered_map>

#include "base/size_table.h"
#include "ir/attributes.h"
#include "ir/term.h"
#include "passes/passes.h"

namespace ingot::passes {

using namespace ir;

namespace {

using Axes = std::vector<int>;

// What loses against every value, in a maximum or in a minimum.
Term loser(DType dtype, bool in_maximum) {
  if (is_float(dtype)) return std::numeric_limits<double>::infinity() * (in_maximum ? -1 : 1);
  if (dtype == DType::Bool) return Term::boolean(!in_maximum);
  return Size(in_maximum ? min_integer(dtype) : max_integer(dtype));
}

class Bounder {
 public:
  explicit Bounder(Graph& graph) : graph_(graph) {}

  std::vector<CountedOutput> run() {
    for (const Value& old : topological_order(graph_)) {
      const Scope scope(graph_, old->layers.empty() ? "" : old->layers[0]);
      replacements_[old] = replacement(old);
    }
    const Scope scope(graph_, "");
    std::vector<CountedOutput> counted;
    std::vector<Output> shapes;
    for (int i = 0; i < std::ssize(graph_.outputs); ++i) {
      const auto& [name, value] = graph_.outputs[i];
      const Axes axes = counted_axes(value->shape, all_axes(value));
      if (axes.empty()) continue;
      Term shape = 0;
      for (const int axis : all_axes(value))
        shape = where(is_equal(iota(value->rank()), axis),
                      minimum(actual(value->shape[axis]), room(value->shape[axis])), shape);
      counted.push_back({i, axes});
      shapes.push_back({name + ".shape", build(shape)});
    }
    graph_.counted.clear();
    map_roots(graph_, [&](const Value& root) { return replacements_.at(root); });
    graph_.outputs.insert(graph_.outputs.end(), shapes.begin(), shapes.end());
    return counted;
  }

 private:
  const Counted& counted_as(const Size& symbol) const {
    return *std::ranges::find(graph_.counted, symbol.symbols()[0], &Counted::symbol);
  }

  bool is_counted(const Size& size) const { return ir::is_counted(graph_, size); }

  Axes counted_axes(const Shape& shape, Axes among) const {
    std::erase_if(among, [&](int axis) { return !is_counted(shape[axis]); });
    return among;
  }

  // An upper or a lower bound that the host can work out.
  Size limit(const Size& size, bool upper) const {
    if (!is_counted(size)) return size;
    const auto parts = parts_of(size);
    if (!parts) return upper ? limit(counted_as(size).bound, true) : 0;
    const auto& [kind, a, b] = *parts;
    if (kind == SizeParts::Kind::Sum) return limit(a, upper) + limit(b, upper);
    if (kind == SizeParts::Kind::Min) return min(limit(a, upper), limit(b, upper));
    if (kind == SizeParts::Kind::Max) return max(limit(a, upper), limit(b, upper));
    if (kind == SizeParts::Kind::Quotient && !is_counted(b) && b.min() > 0)
      return floor_div(limit(a, upper), b);
    if (kind == SizeParts::Kind::Product && b.is_constant()) return limit(a, upper == (b.constant() > 0)) * b;
    if (kind == SizeParts::Kind::Product && a.min() >= 0 && b.min() >= 0)
      return limit(a, upper) * limit(b, upper);
    return upper ? size.max() : size.min();
  }

  Size room(const Size& size) const { return is_counted(size) ? max(limit(size, true), 0) : size; }

  Shape room(Shape shape) const {
    for (Size& size : shape) size = room(size);
    return shape;
  }

  // The size as the run computes it.
  Term actual(const Size& size) const {
    if (!is_counted(size)) return size;
    const auto parts = parts_of(size);
    if (!parts) return replacements_.at(counted_as(size).count);
    constexpr std::array kFunctions{Fn::Add, Fn::Mul, Fn::FloorDiv, Fn::Min, Fn::Max};
    return call(kFunctions.at(static_cast<size_t>(parts->kind)), {actual(parts->a), actual(parts->b)});
  }

  // `x`, which stands for a tensor of `shape`, with `filling` past the real elements along these axes.
  Value masked(const Value& x, const Shape& shape, const Axes& axes, const Term& filling) const {
    Term result = x;
    for (const int axis : counted_axes(shape, axes))
      result = where(is_less(positions(x, axis), actual(shape[axis])), result, filling);
    return build(result, x->dtype);
  }

  static Term within(const Term& index, const Size& size) { return maximum(minimum(index, size - 1), 0); }

  static Value read_along(const Value& x, int axis, const Term& index) {
    return index_select(never_empty(x, axis), axis, build(within(index, x->shape[axis])));
  }

  void refuse_across(const Value& x, const Axes& axes, const Node& node) const {
    if (const Axes counted = counted_axes(x->shape, axes); !counted.empty()) {
      refuse(
          "{} cannot work along axis {} of {}, whose size depends on the data; select after this layer, or "
          "mask with where",
          name_of(node.op), counted[0], x->shape);
    }
  }

  Value pointwise(Node node) const {
    for (Instruction& instruction : node.expr().instructions) {
      const auto* size = std::get_if<Size>(&instruction.scalar);
      if (size == nullptr || !is_counted(*size)) continue;
      node.inputs.push_back(broadcast(build(actual(*size), computed_as(instruction.dtype)), node.shape));
      instruction = {
          .fn = Fn::Operand, .dtype = instruction.dtype, .operand = static_cast<int>(node.inputs.size()) - 1};
    }
    return make_node(std::move(node));
  }

  Value reshape(const Node& old, const Value& x) const {
    const Shape &from = old.inputs[0]->shape, to = room(old.shape);
    // Real elements stay in front where each counted axis starts the same run of elements on both sides.
    const auto starts = [&](const Shape& shape) {
      Shape before;
      for (auto at = shape.begin(); at != shape.end(); ++at) {
        if (is_counted(*at)) before.push_back(product(room(Shape(shape.begin(), at))));
        if (is_counted(*at)) before.push_back(product({shape.begin(), at}));
      }
      return before;
    };
    if (starts(from) == starts(old.shape) && product(x->shape) == product(to)) return ir::reshape(x, to);
    if (from.empty()) return broadcast(x, to);
    Term flat = full(to, Size(0), DType::I64);
    for (int axis = 0; axis < old.rank(); ++axis)
      flat = flat * actual(old.shape[axis]) + along(iota(to[axis]), axis, old.rank());
    Value data = x;
    std::vector<Value> indices(from.size());
    for (int axis = x->rank() - 1; axis >= 0; --axis) {
      data = never_empty(data, axis);
      indices[axis] = build(within(call(Fn::Fmod, {flat, actual(from[axis])}), x->shape[axis]));
      flat = call(Fn::Div, {flat, actual(from[axis])});
    }
    return ir::gather(data, indices, false);
  }

  Value slice(const Node& old, const Value& x) const {
    const auto& [axis, start, step] = *old.as<op::Slice>();
    const Size length = room(old.shape[axis]);
    const bool is_plain = !is_counted(old.shape[axis]) && !is_counted(old.inputs[0]->shape[axis]);
    const bool fits =
        step > 0 && start.min() >= 0 && at_most(start + (length - 1) * step + 1, x->shape[axis]).always();
    if (!is_counted(start) && (is_plain || fits)) return ir::slice(x, axis, start, length, step);
    return read_along(x, axis, Term(iota(length)) * Size(step) + actual(start));
  }

  Value concat(const Node& old, const std::vector<Value>& parts) const {
    const int axis = old.as<op::Concat>()->axis;
    Value joined = ir::concat(parts, axis);
    const Term place = iota(room(old.shape[axis]));
    Term index = place;
    Size end = 0;
    bool has_gaps = joined->shape[axis] != room(old.shape[axis]);
    for (size_t i = 0; i + 1 < parts.size(); ++i) {
      const Size& size = old.inputs[i]->shape[axis];
      end = end + size;
      if (is_counted(size)) index = index + where(is_less(place, actual(end)), 0, room(size) - actual(size));
      has_gaps = has_gaps || is_counted(size);
    }
    return has_gaps ? read_along(joined, axis, index) : joined;
  }

  Value pad(const Node& old, Value x) const {
    op::Pad rest = *old.as<op::Pad>();
    for (const int axis : all_axes(x)) {
      const Size& size = old.inputs[0]->shape[axis];
      if (size == old.shape[axis] ||
          !(is_counted(size) || is_counted(rest.before[axis]) || is_counted(rest.after[axis])))
        continue;
      const Value index = build(Term(iota(room(old.shape[axis]))) - actual(rest.before[axis]));
      const Term at = along(index, axis, x->rank());
      x = build(where(call(Fn::And, {is_at_most(0, at), is_less(at, actual(size))}),
                      read_along(x, axis, index), as_type(rest.value, x->dtype)),
                x->dtype);
      rest.before[axis] = rest.after[axis] = 0;
    }
    return ir::pad(x, rest.before, rest.after, rest.value);
  }

  // Only real indices may fault, and they do so past the real elements.
  Value gather(const Node& old, Value data, std::vector<Value> indices) const {
    const Shape& shape = old.inputs[1]->shape;
    const bool has_padding = !counted_axes(shape, all_axes(indices[0])).empty();
    for (int axis = 0; axis < std::ssize(indices); ++axis) {
      const Size& size = old.inputs[0]->shape[axis];
      Term index = as_type(indices[axis], DType::I64);
      if (old.as<op::Gather>()->wrap_negative) index = where(is_less(index, 0), index + actual(size), index);
      indices[axis] =
          masked(build(where(is_less(index, actual(size)), index, -1)), shape, all_axes(indices[axis]), 0);
      if (has_padding || is_counted(size)) data = never_empty(data, axis);
    }
    const Value result = ir::gather(data, indices, false);
    // The rest repeat the first row. It may be one that was left out because it would overflow a half.
    return result->dtype == DType::F32 ? masked(result, shape, all_axes(indices[0]), 0) : result;
  }

  Value reduce(const Node& old, Node node) const {
    auto& [kind, axes] = std::get<op::Reduce>(node.op);
    const Value& x = old.inputs[0];
    if (kind >= Reduction::ArgMin && !axes.empty()) refuse_across(x, {axes.begin() + 1, axes.end()}, old);
    const Term neutral = kind >= Reduction::Min
                             ? loser(x->dtype, kind == Reduction::Max || kind == Reduction::ArgMax)
                             : Term(kind == Reduction::Product ? 1 : 0);
    node.inputs[0] = masked(node.inputs[0], x->shape, axes, neutral);
    if (kind != Reduction::Mean || counted_axes(x->shape, axes).empty()) return make_node(std::move(node));
    Term count = 1;
    for (const int axis : axes) count = count * actual(x->shape[axis]);
    const Value sum = stored_as(ir::reduce(Reduction::Sum, node.inputs[0], axes), computed_as(x->dtype));
    return build(sum / count, old.dtype);
  }

  // The sort is stable, so the filling stays behind real elements that equal it.
  Value sort(const Node& old, const Value& x) const {
    const auto& [axis, descending, count] = *old.as<op::Sort>();
    const Term last = is_float(x->dtype) && !descending ? std::numeric_limits<double>::quiet_NaN()
                                                        : loser(x->dtype, descending);
    const Size taken = min(room(count), x->shape[axis]);
    Shape after(x->rank(), 0);
    after[axis] = room(count) - taken;
    return ir::pad(ir::sort(masked(x, old.inputs[0]->shape, {axis}, last), axis, descending, taken),
                   Shape(x->rank(), 0), after);
  }

  // For the primitives that keep their form: masks their inputs, or refuses them.
  void prepare_inputs(const Node& old, std::vector<Value>& inputs) const {
    const auto mask = [&](int i, const Axes& axes, const Term& filling) {
      inputs[i] = masked(inputs[i], old.inputs[i]->shape, axes, filling);
    };
    const auto keep_to = [&](int i, int first, int end) {
      Axes others = all_axes(inputs[i]);
      others.erase(others.begin() + first, others.begin() + std::min(end, inputs[i]->rank()));
      refuse_across(old.inputs[i], others, old);
    };
    const int count = static_cast<int>(inputs.size());
    if (const auto* norm = old.as<op::Normalize>()) {
      if (norm->kind < op::Normalize::Kind::Softmax) refuse_across(old.inputs[0], norm->axes, old);
      mask(0, norm->axes, loser(old.dtype, true));
    } else if (const auto* blend = old.as<op::Blend>()) {
      keep_to(0, count - 2, inputs[0]->rank());
      keep_to(1, 0, inputs[1]->rank() - blend->tap_axes);
    } else if (old.is<op::MatMul>()) {
      for (const int i : {0, 1}) mask(i, {old.rank() - 1}, 0);
    } else if (old.is<op::Scatter>()) {
      mask(2, {0, 1}, loser(DType::I64, false));
    } else if (old.is<op::Search>()) {
      mask(0, {0}, loser(inputs[0]->dtype, false));
    } else if (old.is<op::Suppress>()) {
      mask(1, {0, 1}, -1);
    } else if (old.is<op::Check>()) {
      mask(0, all_axes(inputs[0]), Term::boolean(true));
    } else if (old.is<op::RoiAlign>()) {
      mask(0, {0}, 0);
      for (int i = 3; i < count; ++i) keep_to(i, 0, 0);
    } else if (!old.is_view() && !old.is<op::Scan>()) {
      const auto* attention = old.as<op::Attention>();
      const bool has_batch = old.is<op::Convolution>() || old.is<op::Pool>() ||
                             (attention != nullptr && !attention->is_packed());
      for (int i = 0; i < count; ++i) keep_to(i, 0, has_batch ? 1 : 0);
    }
  }

  Value replacement(const Value& old) const {
    Node node = *old;
    Shape sizes = sizes_in(node);
    for (Value& input : node.inputs) {
      sizes.insert(sizes.end(), input->shape.begin(), input->shape.end());
      input = replacements_.at(input);
    }
    if (std::ranges::none_of(sizes, [&](const Size& size) { return is_counted(size); }))
      return node.inputs == old->inputs ? old : make_node(std::move(node));

    node.shape = room(old->shape);
    if (old->is<op::Pointwise>()) return pointwise(std::move(node));
    if (old->is<op::Reshape>()) return reshape(*old, node.inputs[0]);
    if (old->is<op::Slice>()) return slice(*old, node.inputs[0]);
    if (old->is<op::Concat>()) return concat(*old, node.inputs);
    if (old->is<op::Pad>()) return pad(*old, node.inputs[0]);
    if (old->is<op::Gather>())
      return stored_as(gather(*old, node.inputs[0], {node.inputs.begin() + 1, node.inputs.end()}),
                       old->dtype);
    if (old->is<op::Reduce>()) return reduce(*old, std::move(node));
    if (old->is<op::Sort>()) return sort(*old, node.inputs[0]);
    prepare_inputs(*old, node.inputs);
    for_each_size(node, [&](const Size& size) {
      if (is_counted(size))
        refuse("{} cannot take the size {}, which depends on the data", name_of(node.op), size);
    });
    return make_node(std::move(node));
  }

  Graph& graph_;
  std::unordered_map<Value, Value> replacements_;
};

}  // namespace

std::vector<CountedOutput> bound_counted(Graph& graph) {
  return graph.counted.empty() ? std::vector<CountedOutput>{} : Bounder(graph).run();
}

}  // namespace ingot::passes
