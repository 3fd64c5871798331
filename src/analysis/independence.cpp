#include "analysis/independence.h"

#include <algorithm>

#include "passes/score.h"
#include "passes/token_axes.h"

namespace ingot::analysis {

using namespace ir;

namespace {

// Whether every place along the axis holds the same, so that it may be taken to have any factors.
bool repeats(const Node& node, int axis) {
  if (node.is<op::Broadcast>()) return node.inputs[0]->shape[axis] == 1;
  return node.is<op::Pointwise>() && node.inputs.empty();
}

bool same_factors(const std::vector<Factor>& a, const std::vector<Factor>& b) {
  return std::is_permutation(a.begin(), a.end(), b.begin(), b.end());
}

// What can be added to the reduction's elements without a change to its result.
passes::Known identity_of(Reduction kind, DType dtype) {
  if (kind == Reduction::Sum || (kind == Reduction::Max && dtype == DType::Bool)) return 0;
  if (kind == Reduction::Product || (kind == Reduction::Min && dtype == DType::Bool)) return 1;
  return kind == Reduction::Min ? passes::Known(-passes::kHidden) : std::nullopt;
}

}  // namespace

Independence::Independence(const Graph& graph, Premise premise) : premise_(std::move(premise)) {
  if (!graph.counted.empty()) row_length_ = exact_div(graph.counted[0].bound, sizes_[Role::Rows].value());
  for (const Value& node : topological_order(graph)) {
    try {
      Fact fact = follow(node);
      if (!node->epilogue.expr.empty())
        fact = apply(node->epilogue.expr, fact, node->epilogue.operands, node->shape);
      const bool is_offsets =
          fact.relation >= Relation::UncheckedOffsets && fact.relation <= Relation::InnerOffsets;
      require(is_offsets || sizes_.explains(fact.all(), node->shape));
      facts_[node] = std::move(fact);
    } catch (const Unproven&) {
      // It matters only if an output or a check depends on it.
      facts_[node] = {Relation::Unknown};
    }
  }
}

Value Independence::cause_of(const Value& x) const {
  for (const Value& operand : x->operands()) {
    const Relation relation = facts_.at(operand).relation;
    if (relation == Relation::Unknown || relation == Relation::Count) return cause_of(operand);
  }
  return x;
}

void Independence::require(bool condition) {
  if (!condition) throw Unproven{};
}

bool Independence::holds_flags(const Node& node) {
  const Expr& expr = node.expr();
  return !expr.empty() && expr.instructions.back().fn == Fn::Cast &&
         expr.instructions[expr.instructions.back().arguments[0]].dtype == DType::Bool;
}

void Independence::require_same(const std::vector<Value>& values) const {
  for (const Value& x : values) require(is_same(facts_.at(x).relation));
}

Fact Independence::follow(const Value& node) const {
  if (node->is<op::Input>()) return of_input(node);
  if (node->is<op::Iota>()) return of_iota(*node);
  if (node->is<op::Weight>() || node->is<op::Dequantize>()) {
    // A matrix may be an additive mask. A vector is taken to be a scale or a bias.
    return fresh(node->shape, {.may_be_large = node->rank() - std::ranges::count(node->shape, Size(1)) > 1});
  }
  if (const auto* pointwise = node->as<op::Pointwise>())
    return apply(pointwise->expr, std::nullopt, node->inputs, node->shape);
  if (node->is<op::Slice>()) return of_slice(*node);
  if (node->is_view()) return of_view(*node);
  if (node->is<op::Gather>() || node->is<op::Blend>()) return of_gather(*node);
  if (node->is<op::Search>()) return of_search(*node);
  if (node->is<op::CheckOffsets>() || node->is<op::ReduceSequences>()) return of_sequences(*node);
  if (const auto* attention = node->as<op::Attention>())
    return attention->is_packed() ? of_packed_attention(*node) : of_attention(*node);

  require_same(node->inputs);
  if (node->is<op::MatMul>()) return of_matmul(*node);
  if (node->is<op::Reduce>()) return of_reduce(*node);
  if (const auto* norm = node->as<op::Normalize>();
      norm != nullptr && norm->kind >= op::Normalize::Kind::Softmax)
    return of_softmax(*node);
  if (const auto* scan = node->as<op::Scan>()) {  // padding comes after all that it could change
    if (is_whole(facts_.at(node->inputs[0]).on(scan->axis), Role::Length, node->shape[scan->axis]))
      return along(*node, {});
  }
  if (const auto* pad = node->as<op::Pad>()) {
    for (const Size& size : pad->before) require(sizes_.is_fixed(size));
  }
  if (const auto axes = passes::worked_axes(*node)) return along(*node, *axes);
  if (const auto* sort = node->as<op::Sort>()) return along(*node, {sort->axis});
  if (node->is<op::Check>()) return along(*node, {});
  if (node->is<op::Convolution>()) require(facts_.at(node->inputs[1]).factors.empty());
  if (node->is<op::Convolution>() || node->is<op::Pool>() || node->is<op::Scatter>() ||
      node->is<op::Suppress>())
    return along(*node, {1, 2, 3, 4});
  // Any other primitive must not see the joined sizes at all.
  for (const Value& input : node->inputs) require(facts_.at(input).factors.empty());
  if (const auto* custom = node->as<op::Custom>()) require(sizes_.is_fixed(custom->blocks));
  return {.everywhere = {.may_be_large = true}};
}

Fact Independence::fresh(const Shape& shape, Level level, Relation relation) const {
  Fact fact{.relation = relation, .everywhere = level};
  for (int axis = 0; axis < std::ssize(shape); ++axis) fact.add(sizes_.factors_of(shape, axis));
  return fact;
}

std::vector<Factor> Independence::common(const std::vector<Value>& values, int axis) const {
  std::optional<std::vector<Factor>> found;
  for (const Value& x : values) {
    if (repeats(*x, axis)) continue;
    const std::vector<Factor> own = facts_.at(x).on(axis);
    require(!found || same_factors(own, *found));
    found = own;
  }
  return found.value_or(facts_.at(values.front()).on(axis));
}

Fact Independence::apply(const Expr& expr, std::optional<Fact> first, const std::vector<Value>& operands,
                         const Shape& shape) const {
  std::vector<Factor> factors = first ? first->all() : std::vector<Factor>{};
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (first) {
      for (const Value& x : operands)
        require(repeats(*x, axis) || same_factors(facts_.at(x).on(axis), first->on(axis)));
    } else {
      for (const Factor& factor : operands.empty() ? sizes_.factors_of(shape, axis) : common(operands, axis))
        factors.push_back(factor);
    }
  }
  std::vector<Fact> facts;
  if (first) facts.push_back(std::move(*first));
  for (const Value& x : operands) facts.push_back(facts_.at(x));
  return evaluate(expr, facts, factors, sizes_, row_length_);
}

// Whether an axis of this size, with these factors, is that dimension and nothing else.
bool Independence::is_whole(const std::vector<Factor>& factors, Role role, const Size& size) const {
  return factors.size() == 1 && factors[0].role == role && sizes_[role] == size;
}

// A finite fill gives no weight only beside a score that is not filled. In a row that is all masked, it
// gives every key the same weight, padding included.
bool Independence::softmax_ignores(const PlacedFactor& length) const {
  const passes::Effect& padding = length.at_padding.effect;
  return length.role == Role::Length && (padding.exact() == passes::kHidden ||
                                         (padding.is_low() && premise_.mask && !length.at_ones.may_be_large));
}

Level Independence::level_after(const Node& node) const {
  if (node.is<op::Check>()) return {{1}};  // or else the run fails
  const bool gives_activations = node.is<op::MatMul>() || node.is<op::Convolution>() ||
                                 node.is<op::Normalize>() || node.is<op::Attention>() ||
                                 (node.is<op::Gather>() && node.inputs[0]->is_constant);
  const auto* pad = node.as<op::Pad>();
  const auto is_large_input = [&](const Value& x) { return facts_.at(x).everywhere.may_be_large; };
  return {.may_be_large = !gives_activations && ((pad != nullptr && is_large(pad->value)) ||
                                                 std::ranges::any_of(node.inputs, is_large_input))};
}

Fact Independence::of_input(const Value& node) const {
  if (node == premise_.offsets) return {Relation::UncheckedOffsets};
  Fact fact = fresh(node->shape, {.may_be_large = node->dtype != DType::Bool});
  for (PlacedFactor& factor : fact.factors) {
    if (factor.role != Role::Length) continue;
    factor.at_padding = {{0}};
    if (node == premise_.mask) factor.at_ones = {{1}};
  }
  return fact;
}

Fact Independence::of_iota(const Node& node) const {
  const Size& size = node.shape[0];
  if (size == sizes_[Role::Rows]) return fresh(node.shape, {}, Relation::RowNumber);
  if (size == sizes_[Role::Length]) return fresh(node.shape, {}, Relation::Position);
  if (size == sizes_[Role::Packed]) return fresh(node.shape, {}, Relation::TokenNumber);
  return {};
}

Fact Independence::of_view(const Node& node) const {
  const Shape& from = node.inputs[0]->shape;
  Fact fact = facts_.at(node.inputs[0]);
  require(sizes_.explains(fact.all(), from));
  for (Factor& factor : fact.factors) {
    if (const auto* permute = node.as<op::Permute>()) {
      factor.axis = static_cast<int>(std::ranges::find(permute->order, factor.axis) - permute->order.begin());
    } else if (node.is<op::Reshape>()) {
      const std::optional<Factor> moved = sizes_.reshaped(factor, from, node.shape);
      require(moved.has_value());
      factor = *moved;
    }
  }
  for (int axis = 0; axis < node.rank(); ++axis) {
    if (repeats(node, axis)) fact.add(sizes_.factors_of(node.shape, axis));
  }
  return fact;
}

Fact Independence::of_slice(const Node& node) const {
  const auto& [axis, start, step] = *node.as<op::Slice>();
  const Size &from = node.inputs[0]->shape[axis], &size = node.shape[axis];
  Fact fact = facts_.at(node.inputs[0]);
  if (fact.relation == Relation::Offsets) {
    if (start == 0 && size == 1) return {};
    require(start == 1 && step == 1 && size == max(from - 2, 0));
    return {Relation::InnerOffsets};
  }
  require(sizes_.is_fixed(start) && sizes_.explains(fact.all(), node.inputs[0]->shape));
  if (fact.on(axis).empty()) {
    if (size == sizes_[Role::Length]) fact.add({Role::Length, axis});  // a table of positions
    return fact;
  }
  // Tokens that every request has, such as the first.
  require(is_whole(fact.on(axis), Role::Length, from) && step > 0 &&
          (start + (size - 1) * step).max() < std::max<int64_t>(from.min(), 1));
  std::erase_if(fact.factors,
                [&](const Factor& factor) { return factor.axis == node.as<op::Slice>()->axis; });
  return fact;
}

// For a primitive that works along `axes`, and treats each place of the other axes by itself.
Fact Independence::along(const Node& node, const std::vector<int>& axes) const {
  std::vector<Value> inputs = node.inputs;
  if (node.is<op::Convolution>()) inputs.pop_back();
  for (const Value& input : inputs) {
    for (const Factor& factor : facts_.at(input).factors) require(!contains(axes, factor.axis));
  }
  Fact fact{.everywhere = level_after(node)};
  for (int axis = 0; axis < node.rank(); ++axis) {
    if (!contains(axes, axis)) fact.add(common(inputs, axis));
  }
  return fact;
}

Fact Independence::of_reduce(const Node& node) const {
  const op::Reduce& reduce = *node.as<op::Reduce>();
  const Node& input = *node.inputs[0];
  const Fact& x = facts_.at(node.inputs[0]);
  const passes::Known identity = identity_of(reduce.kind, input.dtype);
  const bool is_trivial = identity && x.everywhere.effect.exact() == identity;
  const bool takes_largest = (reduce.kind == Reduction::Max || reduce.kind == Reduction::ArgMax) &&
                             reduce.axes.size() == 1 && input.shape[reduce.axes[0]] == sizes_[Role::Length];
  Fact fact{.everywhere = is_trivial ? x.everywhere : level_after(node)};
  for (const PlacedFactor& factor : x.factors) {
    const bool adds_nothing =
        factor.role == Role::Length && identity && factor.at_padding.effect.exact() == identity;
    if (!contains(reduce.axes, factor.axis)) {
      fact.add(factor);
    } else if (!is_trivial && !adds_nothing && !(takes_largest && softmax_ignores(factor))) {
      require(reduce.kind == Reduction::Sum && input.dtype == DType::I64 && holds_flags(input));
      fact.relation = Relation::Count;
    }
  }
  return fact;
}

Fact Independence::of_softmax(const Node& node) const {
  const op::Normalize& norm = *node.as<op::Normalize>();
  const Fact& x = facts_.at(node.inputs[0]);
  Fact fact;
  for (const PlacedFactor& factor : x.factors) {
    fact.add(factor);
    if (!contains(norm.axes, factor.axis)) continue;
    require(norm.axes.size() == 1 && x.on(factor.axis).size() == 1 && softmax_ignores(factor));
    if (norm.kind == op::Normalize::Kind::Softmax) fact.factors.back().at_padding = {{0}};
  }
  if (norm.kind == op::Normalize::Kind::LogSoftmax) {  // it keeps a fill
    fact.everywhere.may_be_large = x.everywhere.may_be_large;
    for (PlacedFactor& factor : fact.factors) factor.at_ones = factor.at_padding = fact.everywhere;
  }
  return fact;
}

Fact Independence::of_matmul(const Node& node) const {
  const Fact &a = facts_.at(node.inputs[0]), &b = facts_.at(node.inputs[1]);
  const int last = node.rank() - 1;
  for (const Factor& factor : common(node.inputs, last)) {
    require(factor.role == Role::Length &&
            (a.find(factor).at_padding.effect.exact() == 0 || b.find(factor).at_padding.effect.exact() == 0));
  }
  Fact fact;
  for (int axis = 0; axis < last - 1; ++axis) fact.add(common(node.inputs, axis));
  fact.add(a.on(last - 1));
  for (const Factor& factor : b.on(last - 1)) fact.add({factor.role, last, factor.outer});
  return fact;
}

}  // namespace ingot::analysis
