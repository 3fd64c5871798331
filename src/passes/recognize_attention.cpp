// Attention that is written out (a matmul, pointwise work, a softmax over the keys, a matmul) becomes the
// primitive, with the pointwise work as its score function. Scores and weights are no longer rounded to
// the model's type. A query whose softmax is NaN gets what the written form gives it.
#include <algorithm>
#include <cmath>
#include <utility>

#include "ir/rules.h"
#include "passes/expr_builder.h"
#include "passes/fold.h"
#include "passes/formula.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

constexpr int kMostNodesBetween =
    64;  // nodes between the first matmul and the softmax, or views over a scale

Shape matrix_of(const Value& x) {
  return x->rank() < 2 ? Shape{} : Shape(x->shape.end() - 2, x->shape.end());
}

bool keeps_matrices(const Value& x) {
  return x->is<op::Reshape>() && matrix_of(x) == matrix_of(x->inputs[0]);
}

bool only_converts(const Value& x) {
  return x->is<op::Pointwise>() && x->inputs.size() == 1 &&
         x->expr().all_of([](const Instruction& instruction) {
           return instruction.fn == Fn::Operand ||
                  (instruction.fn == Fn::Cast && is_float(instruction.dtype));
         });
}

// The nodes from a matmul up to `x`, each the only user of the one before. Empty if there is no such path.
std::vector<Value> path_from_product(const Value& x, const Users& users, int budget = kMostNodesBetween) {
  if (budget == 0 || users.of(x).size() != 1 || computed_as(x->dtype) != DType::F32) return {};
  if (x->is<op::MatMul>()) return {x};
  std::vector<Value> best;
  if (!x->is<op::Pointwise>() && !keeps_matrices(x)) return best;
  for (const Value& input : x->inputs) {
    if (best.empty() && !input->is_constant) best = path_from_product(input, users, budget - 1);
  }
  if (!best.empty()) best.push_back(x);
  return best;
}

// `x` without a last multiplication by a number, which goes into `scale`.
Value without_scale(const Value& x, double& scale, int budget = kMostNodesBetween) {
  if (x->is_view() && budget > 0) {
    const Value source = without_scale(x->inputs[0], scale, budget - 1);
    return source == x->inputs[0] ? x : apply_view(*x, source);
  }
  const auto* pointwise = x->as<op::Pointwise>();
  if (pointwise == nullptr || pointwise->expr.instructions.size() != 3 || x->inputs.size() != 1 ||
      x->inputs[0]->dtype != x->dtype)
    return x;
  const std::vector<Instruction>& instructions = pointwise->expr.instructions;
  const Instruction& last = instructions.back();
  if (last.fn != Fn::Mul && last.fn != Fn::Div) return x;
  Known factor = fold(instructions[last.arguments[1]], {});
  if (!factor && last.fn == Fn::Mul) factor = fold(instructions[last.arguments[0]], {});
  if (!factor || !std::isnormal(*factor)) return x;
  scale *= last.fn == Fn::Mul ? *factor : 1 / *factor;
  return x->inputs[0];
}

// The w of where(isnan(w), 0, w), if nothing else reads it; otherwise `x`. That is how exporters give zeros
// for a query that sees no key.
Value without_nan_guard(const Value& x, const Users& users) {
  const Formula guard(x);
  if (!guard.is(Fn::Select) || guard.value() != x || guard[1].number() != 0 || !guard[0].is(Fn::NotEqual))
    return x;
  const Value weights = guard[2].value(), test = guard[0].value();
  if (!weights || guard[0][0].value() != weights || guard[0][1].value() != weights) return x;
  const std::vector<Value>& readers = users.of(weights);
  const auto is_guard = [&](const Value& user) {
    return user == x || (user && user == test && users.only(test) == x);
  };
  return users.only(x) && std::ranges::all_of(readers, is_guard) ? weights : x;
}

// An operand of the score. Exporters turn a boolean mask into where(mask, 0, lowest), which is left to the
// kernel.
int read_operand(ExprBuilder& builder, const Value& x, const std::function<Value(const Value&)>& arranged) {
  const Formula choice(without_broadcast(x));
  if (!choice.is(Fn::Select) || !choice[0].value() || !choice[1].number() || !choice[2].number() ||
      !is_float(x->dtype))
    return builder.operand(arranged(x));
  return builder.apply(
      Fn::Select, x->dtype,
      {builder.operand(arranged(broadcast(choice[0].value(), x->shape))),
       builder.scalar(*choice[1].number(), x->dtype), builder.scalar(*choice[2].number(), x->dtype)});
}

class Recognizer {
 public:
  explicit Recognizer(const Graph& graph) : users_(graph) {}

  Value operator()(const Value& old, const Value& node) {
    const Written written = old->is<op::MatMul>() ? match(old) : Written{};
    return current_[old] = written.path.empty() ? node : build(written, node);
  }

 private:
  struct Written {
    std::vector<Value> path;  // from the first matmul to the softmax
    bool has_nan_guard = false;
  };

  Written match(const Value& second) const {
    Value weights = second->inputs[0];
    while (users_.only(weights) && (keeps_matrices(weights) || only_converts(weights)))
      weights = weights->inputs[0];
    if (!users_.only(weights)) return {};
    const Value guarded = std::exchange(weights, without_nan_guard(weights, users_));
    const auto* softmax = weights->as<op::Normalize>();
    if (softmax == nullptr || softmax->kind != op::Normalize::Kind::Softmax ||
        softmax->axes != std::vector{weights->rank() - 1} || second->inputs[0] == second->inputs[1]) {
      return {};
    }
    std::vector<Value> path = path_from_product(weights->inputs[0], users_);
    if (path.empty()) return {};
    // Wider heads have only the plain kernel, which two matmuls would beat.
    const Value& q = path[0]->inputs[0];
    return q->dtype == second->dtype && bytes_for(q->dtype, q->shape.back().max()) <= 1024
               ? Written{path, guarded != weights}
               : Written{};
  }

  Value build(const Written& written, const Value& second) const {
    const std::vector<Value>& path = written.path;
    // Masks broadcast over the heads, so it is best to keep those apart where the model does.
    const auto four = std::ranges::find_if(path, [](const Value& x) { return x->rank() == 4; });
    const Shape& shape = (four == path.end() ? path[0] : *four)->shape;
    const Size heads = shape.size() > 3 ? shape.end()[-3] : 1;
    const Size batch = product({shape.begin(), shape.end() - (shape.size() > 3 ? 3 : 2)});
    const auto arranged = [&](const Value& x) {
      return reshaped(x, {batch, heads, x->shape.end()[-2], x->shape.back()});
    };

    std::vector<std::string> layers = second->layers;
    ExprBuilder builder;
    const Value raw = input("score", DType::F32, arranged(path[0])->shape);
    int score = builder.operand(raw);
    for (size_t i = 1; i < path.size(); ++i) {
      add_layers(layers, path[i]->layers);
      if (path[i]->is_view()) continue;
      std::vector<int> operands;
      for (const Value& x : path[i]->inputs)
        operands.push_back(x == path[i - 1] ? score : read_operand(builder, current_.at(x), arranged));
      score = builder.append(path[i]->expr(), operands);
    }
    add_layers(layers, path[0]->layers);
    const LayerScope scope(layers);
    auto [expr, operands] = builder.finish(score, raw);
    op::Attention op{
        .score = std::move(expr),
        .zeroed = written.has_nan_guard ? op::Attention::Zeroed::All : op::Attention::Zeroed::None};
    std::vector<Value> inputs;
    for (const Value& x : path[0]->inputs)
      inputs.push_back(arranged(without_scale(current_.at(x), op.scale)));
    inputs.push_back(permuted(arranged(second->inputs[1]), {0, 1, 3, 2}));
    inputs.insert(inputs.end(), operands.begin() + 1, operands.end());
    return reshaped(attention(std::move(op), std::move(inputs)), second->shape);
  }

  Users users_;
  std::unordered_map<Value, Value> current_;
};

}  // namespace

void recognize_attention(Graph& graph) { rewrite(graph, Recognizer(graph)); }

}  // namespace ingot::passes
