// RNN, GRU and LSTM, unrolled: one product of all inputs, then a product and pointwise work for each step.

#include "import/onnx/table.h"

namespace ingot::importer::onnx {
namespace {

constexpr int64_t kMostSteps = 4096;

using Activation = std::function<Term(const Term&)>;

// Only the functions that have an alpha or a beta take one from these lists.
struct Parameters {
  Argument::List given;
  size_t taken = 0;

  double next(double fallback) { return taken < given.size() ? given[taken++].number() : fallback; }
};

Activation activation_named(const std::string& name, Parameters& alphas, Parameters& betas) {
  if (name == "Sigmoid") return sigmoid;
  if (name == "Tanh") return [](const Term& x) { return call(Fn::Tanh, {x}); };
  if (name == "Relu") return [](const Term& x) { return maximum(x, 0); };
  if (name == "Softsign") return [](const Term& x) { return x / (call(Fn::Abs, {x}) + 1); };
  if (name == "Softplus") return [](const Term& x) { return softplus(x, 1, 40); };
  if (name == "LeakyRelu") return [a = alphas.next(0.01)](const Term& x) { return leaky_relu(x, a); };
  if (name == "Elu") return [a = alphas.next(1)](const Term& x) { return elu(x, a, 1, 1); };
  if (name == "ThresholdedRelu")
    return [a = alphas.next(1)](const Term& x) { return where(is_less(x, a), 0, x); };
  if (name == "Affine") return [a = alphas.next(1), b = betas.next(0)](const Term& x) { return x * a + b; };
  if (name == "ScaledTanh")
    return [a = alphas.next(1), b = betas.next(1)](const Term& x) { return call(Fn::Tanh, {x * b}) * a; };
  if (name != "HardSigmoid") refuse("the activation '{}' is unknown", name);
  return [a = alphas.next(0.2), b = betas.next(0.5)](const Term& x) { return hard_sigmoid(x, a, b); };
}

// One direction of a layer.
struct Cell {
  Op op;
  int direction;
  Size hidden;
  std::vector<Activation> functions;
  Value weight, bias;  // those of the recurrence; the bias may be null

  Value gates(const Value& all, int first, int count = 1) const {
    return all ? narrow(all, -1, hidden * first, hidden * count) : nullptr;
  }

  Value recur(const Value& h, int first, int count) const {
    return linear(h, narrow(weight, 0, hidden * first, hidden * count), gates(bias, first, count));
  }

  Term activate(int function, const Term& x) const {
    if (!op.has("clip")) return functions[function](x);
    return functions[function](minimum(maximum(x, -op.number("clip", 0)), op.number("clip", 0)));
  }
};

// Each takes the step's projected input and the states, and gives the next states.
std::vector<Term> rnn_step(const Cell& cell, const Value& x, const std::vector<Value>& states) {
  return {cell.activate(0, Term(x) + cell.recur(states[0], 0, 1))};
}

std::vector<Term> gru_step(const Cell& cell, const Value& x, const std::vector<Value>& states) {
  const Value& h = states[0];
  const bool resets_last = cell.op.integer("linear_before_reset", 0) != 0;
  const Value recurred = cell.recur(h, 0, resets_last ? 3 : 2);
  const auto gate = [&](int i) { return cell.activate(0, Term(cell.gates(x, i)) + cell.gates(recurred, i)); };
  const Term update = gate(0), reset = gate(1);
  const Term memory = resets_last ? reset * cell.gates(recurred, 2) : cell.recur(build(reset * h), 2, 1);
  return {(1 - update) * cell.activate(1, memory + cell.gates(x, 2)) + update * h};
}

std::vector<Term> lstm_step(const Cell& cell, const Value& x, const std::vector<Value>& states) {
  const Value recurred = cell.recur(states[0], 0, 4);
  const auto sum = [&](int i) { return Term(cell.gates(x, i)) + cell.gates(recurred, i); };
  const auto gate = [&](int i, const Term& seen) {
    if (!cell.op.has(7)) return cell.activate(0, sum(i));
    return cell.activate(0, sum(i) + seen * cell.gates(select(cell.op[7], 0, cell.direction), i));
  };
  const Term input = gate(0, states[1]);
  const Term forget = cell.op.flag("input_forget") ? 1 - input : gate(2, states[1]);
  const Term memory = forget * states[1] + input * cell.activate(1, sum(3));
  return {gate(1, memory) * cell.functions[2](memory), memory};
}

struct Kind {
  int gates, states;
  std::vector<std::string> activations;  // by default
  std::vector<Term> (*step)(const Cell&, const Value&, const std::vector<Value>&);
};

std::vector<Activation> activations_of(Op op, const Kind& kind, int direction) {
  Parameters alphas{op.attribute("activation_alpha").list()}, betas{op.attribute("activation_beta").list()};
  const Argument::List given = op.attribute("activations").list();
  const size_t count = kind.activations.size(), end = count * (direction + 1);
  if (!given.empty() && given.size() < end) refuse("it needs {} activations for each direction", count);
  std::vector<Activation> all;
  for (size_t i = 0; i < end; ++i)
    all.push_back(
        activation_named(given.empty() ? kind.activations[i % count] : given[i].text(), alphas, betas));
  return {all.end() - std::ssize(kind.activations), all.end()};
}

// x is [length, batch, size]. Gives the hidden states of all steps, then the last states.
std::vector<Value> unroll(Op op, const Kind& kind, const Value& x, int direction, bool backwards) {
  const Size hidden = size_of(op[2], 2), &length = x->shape[0];
  const Value biases =
      op.has(3) ? unflatten(select(op[3], 0, direction), 0, {2, hidden * kind.gates}) : nullptr;
  const Cell cell{op,
                  direction,
                  hidden,
                  activations_of(op, kind, direction),
                  conform(select(op[2], 0, direction),
                          {hidden * kind.gates, op.has("hidden_size") ? op.positive("hidden_size") : hidden}),
                  biases ? select(biases, 0, 1) : nullptr};
  std::vector<Value> states(kind.states, ir::full({x->shape[1], hidden}, 0.0, x->dtype));
  for (int i = 0; i < kind.states; ++i) {
    if (op.has(5 + i))
      states[i] = conform(select(op[5 + i], op.flag("layout") ? 1 : 0, direction), states[i]->shape);
  }
  // A length that varies is unrolled to its bound. Steps past a sequence's end leave its states alone.
  const int64_t steps = length.max();
  const Value projected =
      ir::pad(linear(x, select(op[1], 0, direction), biases ? select(biases, 0, 0) : nullptr), {0, 0, 0},
              {steps - length, 0, 0});
  const Term end = op.has(4) ? minimum(along(op[4], 0, 2), length) : Term(length);
  std::vector<Value> outputs(steps);
  for (int64_t i = 0; i < steps; ++i) {
    const int64_t t = backwards ? steps - 1 - i : i;
    const std::vector<Term> next = kind.step(cell, select(projected, 0, t), states);
    const bool may_be_over = op.has(4) || t >= length.min();
    const Term is_live = is_less(Size(t), end);
    for (int j = 0; j < kind.states; ++j)
      states[j] = build(may_be_over ? where(is_live, next[j], states[j]) : next[j]);
    outputs[t] = op.has(4) ? build(where(is_live, states[0], 0)) : states[0];
  }
  states.insert(states.begin(), ir::slice(stack(outputs, 0), 0, 0, length));
  return states;
}

std::vector<Value> recurrent(Op op, const Kind& kind) {
  const bool batch_first = op.flag("layout");
  const Value x = transpose(with_rank(op.x(), 3), 0, batch_first ? 1 : 0);
  if (x->shape[0].max() < 1 || x->shape[0].max() > kMostSteps)
    refuse("it is unrolled, so its length, {}, must be bounded by 1 to {}", x->shape[0], kMostSteps);
  const std::string_view direction = op.choice("direction", {"forward", "reverse", "bidirectional"});
  std::vector<Value> results = unroll(op, kind, x, 0, direction == "reverse");
  const std::vector<Value> second =
      direction == "bidirectional" ? unroll(op, kind, x, 1, true) : std::vector<Value>{};
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = stack(second.empty() ? std::vector{results[i]} : std::vector{results[i], second[i]}, -3);
    if (batch_first) results[i] = move_axis(results[i], -2, 0);
  }
  return results;
}

}  // namespace

Table recurrent_rows() {
  return {
      {"RNN", "activation_alpha activation_beta activations clip direction hidden_size layout",
       [](Op op) {
         return recurrent(op, {1, 1, {"Tanh"}, rnn_step});
       }},
      {"GRU",
       "activation_alpha activation_beta activations clip direction hidden_size layout linear_before_reset",
       [](Op op) {
         return recurrent(op, {3, 1, {"Sigmoid", "Tanh"}, gru_step});
       }},
      {"LSTM", "activation_alpha activation_beta activations clip direction hidden_size input_forget layout",
       [](Op op) {
         return recurrent(op, {4, 2, {"Sigmoid", "Tanh", "Tanh"}, lstm_step});
       }},
  };
}

}  // namespace ingot::importer::onnx
