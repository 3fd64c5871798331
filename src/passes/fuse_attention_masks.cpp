// A mask computed from smaller tensors is computed inside the attention kernel, so that it never takes
// queries x keys of memory. Its causal or sliding part becomes the band, which lets the kernel skip tiles.
//
// A key that minus infinity hides is left out, whether that is filled in or added. So a NaN in it, or in its
// value, may not reach the queries that it is hidden from. A finite number hides a key only if it is near the
// lowest of the scores' type, which assumes that no score is near the limit of that type.
#include <algorithm>

#include "ir/rules.h"
#include "passes/rewrite.h"
#include "passes/score.h"

namespace ingot::passes {

using namespace ir;

namespace {

constexpr size_t kMostInstructions = 32;

// A fill or addend this low hides keys as minus infinity does, provided that each query sees another.
double hiding_fill(DType dtype) {
  return dtype == DType::F16 ? -60000 : dtype == DType::F64 ? -1e300 : -1e38;
}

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

int inline_mask(ExprBuilder& builder, const Value& x, size_t budget) {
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
  if (!saves && !is_index_arithmetic(root)) return builder.operand(x);

  std::vector<int> operands;
  for (Value input : root->inputs) {
    for (auto view = views.rbegin(); view != views.rend(); ++view) input = apply_view(**view, input);
    operands.push_back(inline_mask(builder, input, budget - pointwise->expr.instructions.size()));
  }
  return builder.append(pointwise->expr, operands);
}

struct Affine {
  int query = 0, key = 0;  // coefficients
  Size constant;

  Affine plus(const Affine& other, int sign) const {
    return {query + sign * other.query, key + sign * other.key, constant + sign * other.constant};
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
    const int axis = coordinate_axis(builder.operand_at(index)).value_or(0);
    return axis >= kQueryAxis ? std::optional(Affine{kKeyAxis - axis, axis - kQueryAxis}) : std::nullopt;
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
    if (bound.query != -bound.key || std::abs(bound.key) != 1) return false;
    const Size width = -bound.constant - (band.from_end ? shift * bound.key : 0);
    if (!width.is_constant() || width.constant() < 0) return false;
    int64_t& side = bound.key > 0 ? narrowed.after : narrowed.before;
    side = side == Band::kAll ? width.constant() : std::min(side, width.constant());
  }
  band = narrowed;
  return !bounds.empty();
}

// Moves what masks it can into a band with this alignment.
Score with_band(Score score, bool from_end, const Size& shift) {
  score.op.band.from_end = from_end;
  const auto first = score.stages.begin() + static_cast<std::ptrdiff_t>(score.first_final());
  score.stages.erase(std::remove_if(first, score.stages.end(),
                                    [&](const Stage& stage) {
                                      return stage.hides() &&
                                             narrow(score.op.band,
                                                    bounds_of(score.builder, stage.instruction), shift);
                                    }),
                     score.stages.end());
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

Value fuse_masks(const Value& node) {
  Score score(
      node, [](ExprBuilder& builder, const Value& x) { return inline_mask(builder, x, kMostInstructions); });
  // The keys and queries of a packed sequence differ by a number that only the run knows.
  if (score.op.is_packed())
    return score.op.band.from_end ? score.to_node() : with_band(score, false, 0).to_node();
  const Shape scores = scores_shape(*node);
  const Size shift = scores[kKeyAxis] - scores[kQueryAxis];
  return with_low_fills_as_band(score, shift).value_or(with_best_band(score, shift)).to_node();
}

}  // namespace

void fuse_attention_masks(Graph& graph) {
  rewrite(graph, [](const Value& /*old*/, const Value& node) {
    return node->is<op::Attention>() ? fuse_masks(node) : node;
  });
}

}  // namespace ingot::passes
