#include "analysis/facts.h"

#include <algorithm>
#include <cmath>

namespace ingot::analysis {

using namespace ir;

namespace {

Level level_of(const Instruction& instruction, const std::vector<Level>& arguments) {
  if (instruction.fn == Fn::Select && arguments[0].effect.value)
    return arguments[*arguments[0].effect.value != 0 ? 1 : 2];
  bool may_be_large = std::ranges::any_of(arguments, &Level::may_be_large);
  if (const auto* size = std::get_if<Size>(&instruction.scalar); size != nullptr && size->is_constant())
    may_be_large |= is_large(static_cast<double>(size->constant()));
  const passes::Effect effect =
      passes::effect_of(instruction, transformed(arguments, std::mem_fn(&Level::effect)));
  return {effect, effect.value ? is_large(*effect.value) : may_be_large && instruction.dtype != DType::Bool};
}

class RelationRule {
 public:
  RelationRule(const Expr& expr, const JoinedSizes& sizes, const std::optional<Size>& row_length)
      : expr_(expr), sizes_(sizes), row_length_(row_length) {}

  Relation operator()(const Instruction& instruction, const std::vector<Relation>& arguments) const {
    if (instruction.fn == Fn::Scalar) {
      const auto* size = std::get_if<Size>(&instruction.scalar);
      return size == nullptr || sizes_.is_fixed(*size) ? Relation::Same : Relation::Unknown;
    }
    const bool keeps_indices = instruction.dtype == DType::I32 || instruction.dtype == DType::I64;
    if (instruction.fn == Fn::Cast && keeps_indices && arguments[0] < Relation::Count) return arguments[0];
    if (instruction.fn == Fn::Cast && is_float(instruction.dtype) && arguments[0] == Relation::SameOrNan)
      return Relation::SameOrNan;
    if (keeps_indices && arguments.size() == 2) {
      if (const auto index = of_indices(instruction, arguments[0], arguments[1])) return *index;
    }
    return std::ranges::all_of(arguments, is_same) ? Relation::Same : of_faults(instruction, arguments);
  }

 private:
  const Scalar* scalar_at(const Instruction& instruction, int argument) const {
    const Instruction& source = expr_.instructions[instruction.arguments[argument]];
    return source.fn == Fn::Scalar ? &source.scalar : nullptr;
  }

  bool has_scalar(const Instruction& instruction, int argument, const Size& size) const {
    const Scalar* scalar = scalar_at(instruction, argument);
    return scalar != nullptr && *scalar == Scalar(size);
  }

  std::optional<Relation> of_indices(const Instruction& instruction, Relation a, Relation b) const {
    if (instruction.fn == Fn::Sub && a == Relation::TokenNumber && b == Relation::FirstToken)
      return Relation::Same;
    if (!row_length_) return std::nullopt;
    if (instruction.fn == Fn::Add && a == Relation::RowStart && b == Relation::Position)
      return Relation::FlatIndex;
    const bool by_length = has_scalar(instruction, 1, *row_length_);
    if (instruction.fn == Fn::Mul && a == Relation::RowNumber && by_length) return Relation::RowStart;
    if (a != Relation::FlatIndex) return std::nullopt;
    if (instruction.fn == Fn::Div && by_length) return Relation::RowNumber;
    if (instruction.fn == Fn::Fmod && by_length) return Relation::Position;
    if (instruction.fn == Fn::Min &&
        has_scalar(instruction, 1, sizes_[Role::Rows].value() * *row_length_ - 1))
      return a;
    return std::nullopt;
  }

  Relation of_faults(const Instruction& instruction, const std::vector<Relation>& arguments) const {
    // Whether a row's number is in range, which it always is.
    if (instruction.fn == Fn::Less && arguments[0] == Relation::RowNumber &&
        has_scalar(instruction, 1, *sizes_[Role::Rows]))
      return Relation::Same;
    if (instruction.fn == Fn::LessEqual && arguments[1] == Relation::RowNumber &&
        (has_scalar(instruction, 0, 0) || has_scalar(instruction, 0, -*sizes_[Role::Rows])))
      return Relation::Same;
    const auto holds = [](Relation x) { return is_same(x) || x == Relation::AllHold; };
    if (instruction.fn == Fn::Equal && arguments[0] == Relation::Count && has_scalar(instruction, 1, 0))
      return Relation::AllHold;
    if (instruction.fn == Fn::And && holds(arguments[0]) && holds(arguments[1])) return Relation::AllHold;
    if (instruction.fn == Fn::Select && holds(arguments[0]) && is_same(arguments[1])) {
      const auto* otherwise = std::get_if<double>(scalar_at(instruction, 2));
      if (otherwise != nullptr && std::isnan(*otherwise)) return Relation::SameOrNan;
    }
    return Relation::Unknown;
  }

  const Expr& expr_;
  const JoinedSizes& sizes_;
  const std::optional<Size>& row_length_;
};

}  // namespace

bool is_large(double value) { return passes::Effect{-std::abs(value)}.is_low(); }

std::vector<Factor> Fact::on(int axis) const {
  std::vector<Factor> found = all();
  std::erase_if(found, [&](const Factor& factor) { return factor.axis != axis; });
  return found;
}

PlacedFactor Fact::find(const Factor& factor) const {
  const auto found = std::find(factors.begin(), factors.end(), factor);
  return found != factors.end() ? *found : PlacedFactor{factor, everywhere, everywhere};
}

Fact evaluate(const Expr& expr, const std::vector<Fact>& operands, const std::vector<Factor>& factors,
              const JoinedSizes& sizes, const std::optional<Size>& row_length) {
  const auto level = [&](const auto& pick) { return interpret(expr, transformed(operands, pick), level_of); };
  const auto relations = transformed(operands, [](const Fact& x) { return x.relation; });
  Fact result{.relation = interpret(expr, relations, RelationRule(expr, sizes, row_length)),
              .everywhere = level([](const Fact& x) { return x.everywhere; })};
  for (const Factor& factor : factors) {
    result.factors.push_back({factor, level([&](const Fact& x) { return x.find(factor).at_padding; }),
                              level([&](const Fact& x) { return x.find(factor).at_ones; })});
  }
  return result;
}

}  // namespace ingot::analysis
