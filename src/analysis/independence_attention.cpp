// The rules for attention.
#include "analysis/independence.h"
#include "ir/rules.h"
#include "passes/score.h"

namespace ingot::analysis {

using namespace ir;
using passes::kKeyAxis;
using passes::kQueryAxis;

Fact Independence::of_attention(const Node& node) const {
  const op::Attention& op = *node.as<op::Attention>();
  const Shape shape = scores_shape(node);
  const std::vector<Value> dense(node.inputs.begin(), node.inputs.begin() + op.first_score_input());
  const std::vector<Value> operands(node.inputs.begin() + op.first_score_input(), node.inputs.end());
  require_same(dense);
  for (const Value& input : dense) require(facts_.at(input).on(3).empty());

  Fact result;
  for (const int axis : {0, 1}) result.add(common(dense, axis));
  const std::vector<Factor> queries = facts_.at(dense[0]).on(kQueryAxis);
  const std::vector<Factor> keys = common({dense[1], dense[2]}, kQueryAxis);
  result.add(queries);
  const bool pads_queries = is_whole(queries, Role::Length, shape[kQueryAxis]);
  require(keys.empty() || is_whole(keys, Role::Length, shape[kKeyAxis]));
  require(op.block_size == 0 || (queries.empty() && keys.empty()));
  const Size shift = op.band.from_end ? shape[kKeyAxis] - shape[kQueryAxis] : 0;
  require(op.band.is_open() || ((queries.empty() || pads_queries) && sizes_.is_fixed(shift)));

  const Factor length{Role::Length, kKeyAxis};
  Fact scores = result;
  if (!keys.empty()) scores.add(length);
  require(sizes_.explains(scores.all(), shape));
  if (!op.score.empty()) scores = apply(op.score, scores, operands, shape);
  require(is_same(scores.relation));

  const bool is_causal = pads_queries && op.band.after == 0 && shift == 0;
  if (keys.empty() || is_causal) return result;
  // A band may hide the keys at which the mask is 1.
  const PlacedFactor padded = scores.find(length);
  require(op.band.is_open() ? softmax_ignores(padded) : padded.at_padding.effect.exact() == passes::kHidden);
  return result;
}

Fact Independence::of_packed_attention(const Node& node) const {
  const op::Attention& op = *node.as<op::Attention>();
  const std::vector<Value> dense(node.inputs.begin(), node.inputs.begin() + 3);
  require_same(dense);
  for (const Value& input : dense) {
    require(facts_.at(input).factors.size() == 1 &&
            is_whole(facts_.at(input).on(kQueryAxis), Role::Packed, input->shape[kQueryAxis]));
  }
  for (const int offsets : {3, 4})
    require(row_length_ || facts_.at(node.inputs[offsets]).relation == Relation::Offsets);

  // The layout and the score's operands count places within a sequence, and have one for each row.
  const std::vector<Value> operands(node.inputs.begin() + op.first_score_input(), node.inputs.end());
  Fact scores;
  scores.add({Role::Rows, 0});
  if (op.block_size > 0) {
    const Fact& layout = facts_.at(node.inputs[op.layout_input()]);
    require(is_same(layout.relation) && layout.all() == scores.all());
  }
  if (!op.score.empty()) require(is_same(apply(op.score, scores, operands, scores_shape(node)).relation));

  Fact result;
  result.add({Role::Packed, kQueryAxis});
  return result;
}

}  // namespace ingot::analysis
