// A mask computed from smaller tensors is computed inside the attention kernel, so that it never takes
// queries x keys of memory. Its causal or sliding part becomes the band, which lets the kernel skip tiles.
// Over a cache, the mask compares keys with queries plus a length that the run gives, which places the band.
//
// A key that minus infinity hides is left out, whether that is filled in or added. So a NaN in it, or in its
// value, may not reach the queries that it is hidden from. A finite number hides a key only if it is near the
// lowest of the scores' type, which assumes that no score is near the limit of that type.
#include <algorithm>
#include <map>

#include "ir/rules.h"
#include "passes/rewrite.h"
#include "passes/score.h"

namespace ingot::passes {

using namespace ir;

namespace {

constexpr size_t kMostInstructions = 32;

bool is_index_arithmetic(const Value& x) {
  std::vector<Value> reached{x};
  for (size_t i = 0; i < reached.size(); ++i) {
    const Value node = reached[i];
    const bool fits =
        node->is_view() || node->is<op::Iota>() || (node->is<op::Pointwise>() && !is_float(node->dtype));
    if (!fits || i > 8 * kMostInstructions) return false;
    reached.insert(reached.end(), node->inputs.begin(), node->inputs.end());
  }
  return true;
}

bool reads_cache(const Value& attention) {
  Value keys = attention->inputs[1];
  while (keys->is_view() || (keys->is<op::Pointwise>() && keys->inputs.size() == 1)) keys = keys->inputs[0];
  return keys->is<op::Overwrite>();
}

// Whether it is one number for each sequence.
bool is_per_sequence(const Value& x) {
  const Shape& real = without_broadcast(x)->shape;
  return std::all_of(real.begin() + 1, real.end(), [](const Size& size) { return size == 1; });
}

// The mask of a cache is always taken apart, to find the band.
int inline_mask(ExprBuilder& builder, const Value& x, size_t budget, bool is_of_cache) {
  const Shape& real = without_broadcast(x)->shape;
  std::vector<Value> views;
  Value root = x;
  for (; root->is_view(); root = root->inputs[0]) views.push_back(root);
  const auto* pointwise = root->as<op::Pointwise>();
  if (pointwise == nullptr || pointwise->expr.instructions.size() > budget) return builder.operand(x);
  // Reading several full-sized operands would cost more than reading their result.
  const auto is_full_sized = [](const Value& input) { return !input->is<op::Broadcast>(); };
  const bool saves =
      real[kQueryAxis] != 1 && real[kKeyAxis] != 1 && std::ranges::count_if(root->inputs, is_full_sized) <= 1;
  if (!saves && !is_of_cache && !is_index_arithmetic(root)) return builder.operand(x);

  std::vector<int> operands;
  for (Value input : root->inputs) {
    for (auto view = views.rbegin(); view != views.rend(); ++view) input = apply_view(**view, input);
    operands.push_back(
        inline_mask(builder, input, budget - pointwise->expr.instructions.size(), is_of_cache));
  }
  return builder.append(pointwise->expr, operands);
}

struct Affine {
  int query = 0, key = 0;  // coefficients
  Size constant;
  std::map<Value, int> lengths;  // the coefficients of integers that the run gives for each sequence

  Affine plus(const Affine& other, int sign) const {
    Affine sum{query + sign * other.query, key + sign * other.key, constant + sign * other.constant, lengths};
    for (const auto& [length, factor] : other.lengths) {
      if ((sum.lengths[length] += sign * factor) == 0) sum.lengths.erase(length);
    }
    return sum;
  }
};

std::optional<Affine> linear_of(const ExprBuilder& builder, int index) {
  const Instruction instruction = builder.instruction(index);
  if (instruction.dtype != DType::I64 && instruction.dtype != DType::I32) return std::nullopt;
  if (instruction.fn == Fn::Scalar) {
    const Size& value = std::get<Size>(instruction.scalar);
    constexpr int64_t kNeverWraps = 1 << 28;
    return value.min() > -kNeverWraps && value.max() < kNeverWraps ? std::optional(Affine{0, 0, value})
                                                                   : std::nullopt;
  }
  if (instruction.fn == Fn::Operand) {
    const Value x = builder.operand_at(index);
    const std::optional<int> axis = coordinate_axis(x);
    if (axis >= kQueryAxis) return Affine{kKeyAxis - *axis, *axis - kQueryAxis};
    if (!is_per_sequence(x)) return std::nullopt;
    return Affine{.lengths = {{x, 1}}};
  }
  const auto a = linear_of(builder, instruction.arguments.front()),
             b = linear_of(builder, instruction.arguments.back());
  if (!a || !b) return std::nullopt;
  if (instruction.fn == Fn::Add || instruction.fn == Fn::Sub)
    return a->plus(*b, instruction.fn == Fn::Add ? 1 : -1);
  if (instruction.fn == Fn::Neg) return Affine{}.plus(*a, -1);
  return instruction.fn == Fn::Cast ? a : std::nullopt;
}

// The condition as linear forms that must all be at most 0. Empty if it is anything else.
std::vector<Affine> bounds_of(const ExprBuilder& builder, int condition) {
  Instruction instruction = builder.instruction(condition);
  if (instruction.fn == Fn::Not) {
    instruction = builder.instruction(instruction.arguments[0]);
    if (instruction.fn != Fn::Less && instruction.fn != Fn::LessEqual) return {};
    instruction.fn = instruction.fn == Fn::Less ? Fn::LessEqual : Fn::Less;
    std::swap(instruction.arguments[0], instruction.arguments[1]);
  }
  if (instruction.fn != Fn::Less && instruction.fn != Fn::LessEqual) return {};
  const Instruction left = builder.instruction(instruction.arguments[0]);
  const auto a = linear_of(builder, left.fn == Fn::Abs ? left.arguments[0] : instruction.arguments[0]);
  const auto b = linear_of(builder, instruction.arguments[1]);
  if (!a || !b) return {};
  const Affine rest = Affine{0, 0, instruction.fn == Fn::Less ? 1 : 0}.plus(*b, -1);
  if (left.fn == Fn::Abs) return {rest.plus(*a, 1), rest.plus(*a, -1)};
  return {rest.plus(*a, 1)};
}

// Narrows the band to a condition. False, with no change, if a band cannot say it.
bool narrow(Band& band, const std::vector<Affine>& bounds, const Size& shift) {
  Band narrowed = band;
  for (const Affine& bound : bounds) {
    if (bound.query != -bound.key || std::abs(bound.key) != 1 || !bound.lengths.empty()) return false;
    const Size width = -bound.constant - (band.from_end ? shift * bound.key : 0);
    if (!width.is_constant() || width.constant() < 0) return false;
    int64_t& side = bound.key > 0 ? narrowed.after : narrowed.before;
    side = side == Band::kAll ? width.constant() : std::min(side, width.constant());
  }
  band = narrowed;
  return !bounds.empty();
}

// Drops the masks that `absorbs` takes into the band, given their bounds.
void move_into_band(Score& score, const std::function<bool(std::vector<Affine>)>& absorbs) {
  const auto first = score.stages.begin() + static_cast<std::ptrdiff_t>(score.first_final());
  const auto moves = [&](const Stage& stage) {
    return stage.hides() && absorbs(bounds_of(score.builder, stage.instruction));
  };
  score.stages.erase(std::remove_if(first, score.stages.end(), moves), score.stages.end());
}

// Moves what masks it can into a band with this alignment.
Score with_band(Score score, bool from_end, const Size& shift) {
  score.op.band.from_end = from_end;
  move_into_band(score,
                 [&](const std::vector<Affine>& bounds) { return narrow(score.op.band, bounds, shift); });
  return score;
}

// If a mask says key <= query + place, where the place has one length in it.
std::optional<Score> with_placed_band(Score score, const Shape& scores) {
  // A lone query has no coordinate.
  const auto with_query = [&](Affine bound) {
    if (scores[kQueryAxis] == 1) bound.query = -bound.key;
    return bound;
  };
  std::optional<Affine> place;
  for (size_t i = score.first_final(); i < score.stages.size() && !place; ++i) {
    if (!score.stages[i].hides()) continue;
    const std::vector<Affine> bounds = bounds_of(score.builder, score.stages[i].instruction);
    if (bounds.size() != 1) continue;
    const Affine bound = with_query(bounds[0]);
    if (bound.key == 1 && bound.query == -1 && bound.lengths.size() == 1 &&
        bound.lengths.begin()->second == -1)
      place = Affine{-1, 1}.plus(bound, -1);
  }
  if (!place || !score.op.band.is_open()) return std::nullopt;
  score.op.band = {};
  move_into_band(score, [&](std::vector<Affine> bounds) {
    for (Affine& bound : bounds) bound = with_query(bound).plus(*place, bound.key);
    return narrow(score.op.band, bounds, 0);
  });
  score.op.band.from_end = score.op.band.placed = true;
  const Value& length = without_broadcast(place->lengths.begin()->first);
  Value first = cast(reshaped(length, {length->shape[0]}), DType::I64);
  if (place->constant != 0) first = apply(Fn::Add, {first, integer(place->constant)});
  score.place = broadcast(first, {scores[0]});
  return score;
}

// `shift` is keys - queries.
Score with_best_band(const Score& score, const Size& shift) {
  if (shift == 0) return with_band(score, false, shift);
  if (!score.op.band.is_open()) return with_band(score, score.op.band.from_end, shift);
  const Score top = with_band(score, false, shift), bottom = with_band(score, true, shift);
  return bottom.stages.size() < top.stages.size() ? bottom : top;
}

// The score with its very low fills as a band, if nothing else masks it and no query is left without keys.
std::optional<Score> with_low_fills_as_band(Score score, const Size& shift) {
  constexpr double kLeastGap = 1000;  // after the scales that follow, far more than a weight's exponent spans
  double scale = 1;
  for (auto stage = score.stages.rbegin(); stage != score.stages.rend(); ++stage) {
    if (stage->kind == Stage::Kind::Scale) {
      scale *= stage->number;
    } else if (stage->kind != Stage::Kind::Add && stage->number <= hiding_fill(stage->dtype) &&
               stage->number * scale <= -kLeastGap) {
      *stage = {Stage::Kind::Keep, stage->instruction, kHidden};
    }
  }
  score = with_best_band(score, shift);
  const Band& band = score.op.band;
  const bool sees_a_key = shift.min() >= 0 || (band.from_end ? band.after : band.before) == Band::kAll;
  const bool only_scales =
      std::ranges::all_of(score.stages, [](const Stage& stage) { return stage.kind == Stage::Kind::Scale; });
  return sees_a_key && only_scales && score.starts_raw() && !score.layout ? std::optional(score)
                                                                          : std::nullopt;
}

Value fuse_masks(const Value& node, const Graph& graph) {
  const bool is_cached = reads_cache(node);
  const auto read = [&](ExprBuilder& builder, const Value& x) {
    return inline_mask(builder, x, is_cached ? 2 * kMostInstructions : kMostInstructions, is_cached);
  };
  Score score(node, read, is_cached && graph.ignores_padded_queries);
  if (score.place) return node;
  // The keys and queries of a packed sequence differ by a number that only the run knows.
  if (score.op.is_packed())
    return score.op.band.from_end ? score.to_node() : with_band(score, false, 0).to_node();
  const Shape scores = scores_shape(*node);
  if (auto placed = is_cached ? with_placed_band(score, scores) : std::nullopt) return placed->to_node();
  const Size shift = scores[kKeyAxis] - scores[kQueryAxis];
  return with_low_fills_as_band(score, shift).value_or(with_best_band(score, shift)).to_node();
}

}  // namespace

void fuse_attention_masks(Graph& graph) {
  rewrite(graph, [&](const Value& /*old*/, const Value& node) {
    return node->is<op::Attention>() ? fuse_masks(node, graph) : node;
  });
}

}  // namespace ingot::passes
