#include "passes/score.h"

#include <algorithm>
#include <cmath>

#include "ir/build.h"
#include "ir/rules.h"
#include "passes/fold.h"

namespace ingot::passes {

using namespace ir;
using Kind = Stage::Kind;

namespace {

// An instruction that one condition decides, however it is spelled: (1 - float(mask)) * lowest, or
// tril(ones) == 0.
struct Choice {
  int condition;  // -1 for a constant
  double then, otherwise;
};

std::optional<Choice> choice_of(const ExprBuilder& builder, int index) {
  const Instruction instruction = builder.instruction(index);
  if (const auto number = fold(instruction, {})) return Choice{-1, *number, *number};
  const auto itself = instruction.dtype == DType::Bool ? std::optional(Choice{index, 1, 0}) : std::nullopt;
  int condition = -1;
  std::vector<Known> then, otherwise;
  for (const int argument : instruction.arguments) {
    const std::optional<Choice> part = choice_of(builder, argument);
    if (!part || (condition >= 0 && part->condition >= 0 && part->condition != condition)) return itself;
    condition = std::max(condition, part->condition);
    then.emplace_back(part->then);
    otherwise.emplace_back(part->otherwise);
  }
  const Known a = fold(instruction, then), b = fold(instruction, otherwise);
  return a && b ? Choice{condition, *a, *b} : itself;
}

}  // namespace

Score::Score(const Value& attention, const Reader& read, bool hides_low)
    : op(*attention->as<op::Attention>()),
      layout(op.block_size > 0 ? attention->inputs[op.layout_input()] : nullptr),
      place(op.band.placed ? attention->inputs[op.place_input()] : nullptr),
      hides_low_(hides_low),
      node_(attention),
      raw_(input("score", computed_as(attention->inputs[0]->dtype), scores_shape(*attention))),
      core_(builder.operand(raw_)) {
  std::vector<int> operands{core_};
  for (size_t i = op.first_score_input(); i < attention->inputs.size(); ++i)
    operands.push_back(read(builder, attention->inputs[i]));
  if (!op.score.empty()) core_ = builder.append(op.score, operands);
  while (peel()) {
  }
  std::ranges::reverse(stages);
}

// Keys show where the mask's instruction is `shows`.
void Score::add_mask(Stage mask, bool shows) {
  const std::optional<Choice> choice = choice_of(builder, mask.instruction);
  if (choice && choice->then == choice->otherwise && shows == (choice->then != 0)) return;
  if (choice && choice->then != choice->otherwise) {
    mask.instruction = choice->condition;
    shows = shows == (choice->then != 0);
  }
  if (hides_low_ && mask.number <= hiding_fill(mask.dtype)) {
    mask.number = kHidden;
    if (op.zeroed == op::Attention::Zeroed::None) op.zeroed = op::Attention::Zeroed::Hidden;
  }
  if (mask.number == kHidden) mask.kind = Kind::Keep;
  const Instruction instruction = builder.instruction(mask.instruction);
  if (mask.kind == Kind::Keep && instruction.fn == (shows ? Fn::And : Fn::Or)) {
    for (const int part : instruction.arguments) add_mask({mask.kind, part, mask.number, mask.dtype}, shows);
  } else {
    if (!shows) mask.instruction = builder.apply(Fn::Not, DType::Bool, {mask.instruction});
    stages.push_back(mask);
  }
}

void Score::add_addend(int addend, DType dtype) {
  const Instruction instruction = builder.instruction(addend);
  const std::optional<Choice> choice = choice_of(builder, addend);
  if (choice && choice->condition >= 0 && (choice->then == 0) != (choice->otherwise == 0)) {
    // The mask may have been made in a narrower type than the scores, whose lowest number it then has.
    add_mask({Kind::Lower, choice->condition, choice->then + choice->otherwise,
              hides_low_ && instruction.dtype == DType::F16 ? DType::F16 : dtype},
             choice->then == 0);
  } else if (hides_low_ && instruction.fn == Fn::Add) {  // as T5's bias and mask
    for (const int part : instruction.arguments) add_addend(part, dtype);
  } else if (const auto fill = hides_low_ && instruction.fn == Fn::Select
                                   ? choice_of(builder, instruction.arguments[2])
                                   : std::nullopt;
             fill && fill->condition < 0 && fill->then <= hiding_fill(instruction.dtype)) {
    add_mask({Kind::Keep, instruction.arguments[0], fill->then, instruction.dtype}, true);
    add_addend(instruction.arguments[1], dtype);
  } else if (!choice || choice->condition >= 0 || choice->then != 0) {
    stages.push_back({Kind::Add, addend});
  }
}

// Turns the outermost instruction of the core into stages, if it is one that passes the score on.
bool Score::peel() {
  const Instruction instruction = builder.instruction(core_);
  const auto follows = [&](int argument) { return contains(builder.finish(argument).operands, raw_); };
  if (std::ranges::count_if(instruction.arguments, follows) != 1) return false;
  const int inner = *std::ranges::find_if(instruction.arguments, follows);
  if (computed_as(builder.instruction(inner).dtype) != raw_->dtype) return false;
  const bool is_last = inner == instruction.arguments.back();
  const int other = is_last && instruction.arguments.size() > 1 ? instruction.arguments.end()[-2]
                                                                : instruction.arguments.back();
  const std::optional<Choice> choice = choice_of(builder, other);
  const bool is_number = choice && choice->condition < 0;
  const double number = is_number ? choice->then : 0;

  if (instruction.fn == Fn::Select && is_number) {
    add_mask({Kind::Keep, instruction.arguments[0], number, instruction.dtype}, !is_last);
  } else if (instruction.fn == Fn::Add) {
    add_addend(other, instruction.dtype);
  } else if ((instruction.fn == Fn::Mul || (instruction.fn == Fn::Div && !is_last)) && number > 0 &&
             std::isfinite(number)) {
    stages.push_back({Kind::Scale, -1, instruction.fn == Fn::Mul ? number : 1 / number});
  } else if (instruction.fn != Fn::Cast) {
    return false;
  }
  core_ = inner;
  return true;
}

size_t Score::first_final() const {
  const auto undoes = [](const Stage& stage) { return stage.kind == Kind::Keep && !stage.hides(); };
  return stages.rend() - std::find_if(stages.rbegin(), stages.rend(), undoes);
}

Value Score::to_node() {
  const DType dtype = raw_->dtype;
  op::Attention result = op;
  int score = core_;
  for (const Stage& stage : stages) {
    const int number = builder.scalar(stage.number, dtype);
    if (stage.kind == Kind::Keep) {
      score = builder.apply(Fn::Select, dtype, {stage.instruction, score, number});
    } else if (stage.kind == Kind::Lower) {
      score = builder.apply(
          Fn::Add, dtype,
          {score, builder.apply(Fn::Select, dtype, {stage.instruction, builder.scalar(0.0, dtype), number})});
    } else if (stage.kind == Kind::Add) {
      score = builder.apply(Fn::Add, dtype, {score, stage.instruction});
    } else if (builder.operand_at(score) == raw_) {
      result.scale *= stage.number;
    } else {
      score = builder.apply(Fn::Mul, dtype, {score, number});
    }
  }
  auto [expr, operands] = builder.finish(score, raw_);
  result.score = builder.operand_at(score) == raw_ ? Expr{} : std::move(expr);
  Node node = *node_;
  node.inputs.resize(op.layout_input());
  if (layout) node.inputs.push_back(layout);
  if (place) node.inputs.push_back(place);
  node.inputs.insert(node.inputs.end(), operands.begin() + 1, operands.end());
  node.op = std::move(result);
  return make_node(std::move(node));
}

}  // namespace ingot::passes
