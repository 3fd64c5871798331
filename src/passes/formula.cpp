#include "passes/formula.h"

#include "ir/rules.h"
#include "passes/fold.h"

namespace ingot::passes {

using namespace ir;

namespace {

// Keeps a match quick on a long chain of copies.
constexpr int kMostHops = 8;

int last_step(const Value& x) {
  const auto* pointwise = x->as<op::Pointwise>();
  return pointwise != nullptr ? static_cast<int>(pointwise->expr.steps.size()) - 1 : -1;
}

}  // namespace

Formula::Formula(const Value& x) : Formula(x, last_step(x)) {}

Formula::Formula(Value node, int step) : node_(std::move(node)), step_(step) {
  for (int hop = 0; hop < kMostHops && is(Fn::Operand); ++hop) {
    node_ = Value(node_->inputs[this->step().operand]);
    step_ = last_step(node_);
  }
}

std::vector<std::pair<Formula, Formula>> Formula::commuted(Fn fn) const {
  if (!is(fn)) return {};
  const Formula a = (*this)[0], b = (*this)[1];
  return {{a, b}, {b, a}};
}

std::optional<double> Formula::number() const { return is(Fn::Scalar) ? fold(step(), {}) : std::nullopt; }

std::optional<Size> Formula::size() const {
  const Size* size = is(Fn::Scalar) ? std::get_if<Size>(&step().scalar) : nullptr;
  return size != nullptr ? std::optional(*size) : std::nullopt;
}

Value Formula::value() const { return step_ == last_step(node_) ? node_ : nullptr; }

bool Formula::equals(const Formula& other, int depth) const {
  if (node_ == other.node_ && step_ == other.step_) return true;
  if (depth == 0) return false;
  if (step_ < 0 || other.step_ < 0) {
    return step_ == other.step_ && node_->op == other.node_->op && node_->shape == other.node_->shape &&
           node_->dtype == other.node_->dtype && node_->inputs.size() == 1 &&
           Formula(node_->inputs[0]).equals(Formula(other.node_->inputs[0]), depth - 1) &&
           node_->inputs[0]->shape == other.node_->inputs[0]->shape;
  }
  Step a = step(), b = other.step();
  if (a.fn != b.fn || a.fn == Fn::Operand || a.arguments.size() != b.arguments.size()) return false;
  for (int i = 0; i < std::ssize(a.arguments); ++i) {
    if (!(*this)[i].equals(other[i], depth - 1)) return false;
  }
  a.arguments = b.arguments;
  return a == b;
}

}  // namespace ingot::passes
