#include "passes/formula.h"

#include "ir/rules.h"
#include "passes/fold.h"

namespace ingot::passes {

using namespace ir;

namespace {

// Keeps a match quick on a long chain of copies.
constexpr int kMostHops = 8;

int last_instruction(const Value& x) {
  const auto* pointwise = x->as<op::Pointwise>();
  return pointwise != nullptr ? static_cast<int>(pointwise->expr.instructions.size()) - 1 : -1;
}

}  // namespace

Formula::Formula(const Value& x) : Formula(x, last_instruction(x)) {}

Formula::Formula(Value node, int instruction) : node_(std::move(node)), instruction_(instruction) {
  for (int hop = 0; hop < kMostHops && is(Fn::Operand); ++hop) {
    node_ = Value(node_->inputs[this->instruction().operand]);
    instruction_ = last_instruction(node_);
  }
}

std::vector<std::pair<Formula, Formula>> Formula::commuted(Fn fn) const {
  if (!is(fn)) return {};
  const Formula a = (*this)[0], b = (*this)[1];
  return {{a, b}, {b, a}};
}

std::optional<double> Formula::number() const {
  return is(Fn::Scalar) ? fold(instruction(), {}) : std::nullopt;
}

std::optional<Size> Formula::size() const {
  const Size* size = is(Fn::Scalar) ? std::get_if<Size>(&instruction().scalar) : nullptr;
  return size != nullptr ? std::optional(*size) : std::nullopt;
}

Value Formula::value() const { return instruction_ == last_instruction(node_) ? node_ : nullptr; }

bool Formula::equals(const Formula& other, int depth) const {
  if (node_ == other.node_ && instruction_ == other.instruction_) return true;
  if (depth == 0) return false;
  if (instruction_ < 0 || other.instruction_ < 0) {
    return instruction_ == other.instruction_ && node_->op == other.node_->op &&
           node_->shape == other.node_->shape && node_->dtype == other.node_->dtype &&
           node_->inputs.size() == 1 &&
           Formula(node_->inputs[0]).equals(Formula(other.node_->inputs[0]), depth - 1) &&
           node_->inputs[0]->shape == other.node_->inputs[0]->shape;
  }
  Instruction a = instruction(), b = other.instruction();
  if (a.fn != b.fn || a.fn == Fn::Operand || a.arguments.size() != b.arguments.size()) return false;
  for (int i = 0; i < std::ssize(a.arguments); ++i) {
    if (!(*this)[i].equals(other[i], depth - 1)) return false;
  }
  a.arguments = b.arguments;
  return a == b;
}

}  // namespace ingot::passes
