// The rules for the primitives that take indices or offsets.
#include <algorithm>

#include "analysis/independence.h"

namespace ingot::analysis {

using namespace ir;

bool Independence::picks_its_own(const Value& data, int axis, const Fact& index) const {
  const std::vector<Factor> factors = facts_.at(data).on(axis);
  const Size& size = data->shape[axis];
  if (factors.empty()) return is_same(index.relation);
  if (is_whole(factors, Role::Rows, size)) return index.relation == Relation::RowNumber;
  if (is_whole(factors, Role::Packed, size)) return index.relation == Relation::TokenNumber;
  if (is_whole(factors, Role::Length, size)) {
    // Any other index might lie in the padding, where the request's own run would fail or count from its end.
    const passes::Known place = index.everywhere.effect.exact();
    return index.relation == Relation::Position ||
           (is_same(index.relation) && place >= 0 &&
            place < static_cast<double>(std::max<int64_t>(size.min(), 1)));
  }
  return index.relation == Relation::FlatIndex && size == sizes_[Role::Rows].value() * row_length_.value() &&
         std::ranges::count(factors, Factor{Role::Rows, axis}) == 1;
}

Fact Independence::of_gather(const Node& node) const {
  const auto* blend = node.as<op::Blend>();
  const std::vector<Value> others(node.inputs.begin() + 1, node.inputs.end());
  const std::vector<Value> indices(others.begin() + (blend != nullptr ? 1 : 0), others.end());
  const int indexed = static_cast<int>(indices.size()), index_rank = indices[0]->rank();
  const int leading = index_rank - (blend != nullptr ? blend->tap_axes : 0);
  const Fact& data = facts_.at(node.inputs[0]);

  Fact fact{.everywhere = level_after(node)};
  if (row_length_ && blend == nullptr && indexed == 1 &&
      is_whole(data.on(0), Role::Packed, node.inputs[0]->shape[0])) {
    // remove_padding puts the tokens back in their rows.
    require(is_same(data.relation) && indices[0]->shape == Shape{sizes_[Role::Rows].value(), *row_length_});
    fact = fresh(indices[0]->shape, facts_.at(node.inputs[0]).everywhere);
  } else {
    if (data.relation == Relation::Offsets) {
      require(blend == nullptr && facts_.at(indices[0]).relation == Relation::RowNumber);
      fact.relation = Relation::FirstToken;
    } else {
      if (blend != nullptr) require_same({node.inputs[0], others[0]});
      require(data.relation <= Relation::RowNumber);
      if (blend == nullptr) fact.relation = data.relation;
      for (int axis = 0; axis < indexed; ++axis)
        require(picks_its_own(node.inputs[0], axis, facts_.at(indices[axis])));
    }
    for (int axis = 0; axis < index_rank; ++axis) {
      for (const Factor& factor : common(others, axis)) {
        require(axis < leading);
        fact.add(factor);
      }
    }
  }
  for (const Factor& factor : data.factors) {
    if (factor.axis >= indexed) fact.add({factor.role, factor.axis - indexed + leading, factor.outer});
  }
  return fact;
}

Fact Independence::of_search(const Node& node) const {
  const Fact &sorted = facts_.at(node.inputs[0]), &values = facts_.at(node.inputs[1]);
  Fact fact;
  fact.add(values.all());
  if (values.relation != Relation::TokenNumber) {
    require_same(node.inputs);
    require(sorted.factors.empty());
  } else if (row_length_ && node.inputs[0]->shape[0] == sizes_[Role::Rows].value() * *row_length_) {
    fact.relation = Relation::FlatIndex;  // remove_padding finds the real tokens
  } else {
    require(sorted.relation == Relation::InnerOffsets);
    fact.relation = Relation::RowNumber;
  }
  return fact;
}

Fact Independence::of_sequences(const Node& node) const {
  const Fact& x = facts_.at(node.inputs[0]);
  if (const auto* check = node.as<op::CheckOffsets>()) {
    if (is_same(x.relation)) {
      require(x.factors.empty() && sizes_.is_fixed(check->rows) && sizes_.is_fixed(check->longest));
      return {};
    }
    require(x.relation == Relation::UncheckedOffsets && check->rows == sizes_[Role::Packed] &&
            (sizes_.is_fixed(check->longest) || check->longest == check->rows));
    return {Relation::Offsets};
  }
  const Fact& offsets = facts_.at(node.inputs[1]);
  const bool joins = offsets.relation == Relation::Offsets;
  require(is_same(x.relation));
  if (row_length_ && node.shape[0] == 1 && node.as<op::ReduceSequences>()->kind == Reduction::Sum &&
      holds_flags(*node.inputs[0]) && is_whole(x.on(0), Role::Packed, node.inputs[0]->shape[0]))
    return {Relation::Count};  // propagate_faults sums over all real tokens
  require(joins ? is_whole(x.on(0), Role::Packed, node.inputs[0]->shape[0])
                : is_same(offsets.relation) && offsets.factors.empty() && x.on(0).empty());
  Fact fact{.everywhere = level_after(node)};
  for (const Factor& factor : x.factors) fact.add(factor.axis == 0 ? Factor{Role::Rows, 0} : factor);
  return fact;
}

}  // namespace ingot::analysis
