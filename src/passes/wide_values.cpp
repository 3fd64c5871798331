// Only the operands of products must be halves. Arithmetic is fp32 either way, so any other value is narrowed
// just to save memory traffic, and only where that is as safe as torch.autocast: between one product or norm
// and the next. docs/precision.md has the rules.
#include "passes/wide_values.h"

#include <algorithm>
#include <cmath>

#include "passes/fold.h"
#include "passes/layer_patterns.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

using ValueSet = std::unordered_set<Value>;

bool is_elementwise(const Node& node) { return only_copies(node) || node.is<op::Pointwise>(); }

// The inputs whose values pass into the result, as opposed to indices and masks.
std::vector<Value> passed_inputs(const Node& node) {
  if (is_elementwise(node)) return node.inputs;
  if (node.is<op::Gather>() || node.is<op::Pool>() || node.is<op::Blend>()) return {node.inputs[0]};
  if (node.is<op::Scatter>()) return {node.inputs[0], node.inputs[1]};
  if (node.is<op::RoiAlign>()) return {node.inputs.begin() + 3, node.inputs.end()};
  return {};
}

bool any_instruction(const Node& node, const auto& predicate) {
  return node.is<op::Pointwise>() && node.expr().any_of(predicate);
}

bool applies(const Node& node, std::initializer_list<Fn> any) {
  return any_instruction(node, [&](const Instruction& instruction) { return contains(any, instruction.fn); });
}

// Such as a mask's -10000, or the 1e-9 that keeps a divisor from zero.
bool has_extreme_constant(const Node& node) {
  // Well under fp16's limit, as older models mask with -10000 and then add more.
  const auto is_large = [](double value) { return std::isfinite(value) && std::abs(value) >= 1e4; };
  constexpr double kLeastNormalF16 = 0x1p-14;
  if (const auto* pad = node.as<op::Pad>()) return is_large(pad->value);
  return any_instruction(node, [&](const Instruction& instruction) {
    if (instruction.fn != Fn::Scalar || !is_float(instruction.dtype)) return false;
    if (const auto* size = std::get_if<Size>(&instruction.scalar))
      return is_large(static_cast<double>(size->max())) || is_large(static_cast<double>(size->min()));
    const double value = std::get<double>(instruction.scalar);
    // Batch norm's epsilon, among the weights, does not count.
    return is_large(value) || (!node.is_constant && value != 0 && std::abs(value) < kLeastNormalF16);
  });
}

bool is_softmax(const Node& node) {
  const auto* norm = node.as<op::Normalize>();
  return norm != nullptr && norm->kind >= op::Normalize::Kind::Softmax;
}

bool resets_scale(const Node& node) { return node.is<op::Normalize>() && !is_softmax(node); }

// Whether its result may be far larger or smaller than its arguments.
bool spreads_range(const Node& node) {
  return is_softmax(node) || any_instruction(node, [&](const Instruction& instruction) {
           if (instruction.fn == Fn::Mul) return instruction.arguments[0] == instruction.arguments[1];
           if (instruction.fn == Fn::Div)
             return node.expr().instructions[instruction.arguments[1]].fn != Fn::Scalar;
           constexpr std::array kSteep{Fn::Pow,   Fn::Exp, Fn::Expm1, Fn::Log,  Fn::Log1p,
                                       Fn::Rsqrt, Fn::Tan, Fn::Sinh,  Fn::Cosh, Fn::Lgamma};
           return contains(kSteep, instruction.fn);
         });
}

bool sums(const Node& node) {
  const auto* pool = node.as<op::Pool>();
  const auto* scatter = node.as<op::Scatter>();
  if (scatter != nullptr) return scatter->kind == Merge::Sum || scatter->kind == Merge::Product;
  return node.is<op::Reduce>() || node.is<op::Scan>() || node.is<op::ReduceSequences>() ||
         (pool != nullptr && pool->kind == Reduction::Sum);
}

// Masks, coordinates, what is put in order, and arguments whose last digits matter however large they are:
// the sine of 1000.3, or its floor.
bool needs_exact_input(const Node& node, size_t input) {
  if (node.is<op::Attention>()) return input >= 3;
  if (node.is<op::Blend>()) return input == 1;
  // These tell masked elements from others, and may see nothing but masked ones.
  if (const auto* reduce = node.as<op::Reduce>()) return reduce->kind >= Reduction::Min;
  if (node.is<op::Sort>() || node.is<op::Suppress>() || node.is<op::RoiAlign>()) return input == 0;
  return is_softmax(node) || any_instruction(node, jumps) || applies(node, {Fn::Sin, Fn::Cos});
}

// Rotary embeddings multiply positions by frequencies in a matmul of depth 1.
bool is_cheap_to_keep(const Node& node) {
  return is_elementwise(node) || node.is<op::Gather>() ||
         (node.is<op::MatMul>() && node.inputs[0]->shape.back() == 1);
}

// What computes the elements of `x`.
Value origin_of(Value x) {
  const auto converts = [](const Instruction& instruction) {
    return instruction.fn == Fn::Operand || instruction.fn == Fn::Cast;
  };
  while (x->is_view() || (x->is<op::Pointwise>() && x->inputs.size() == 1 && is_float(x->inputs[0]->dtype) &&
                          !any_instruction(*x, std::not_fn(converts))))
    x = Value(x->inputs[0]);
  return x;
}

class WidthAnalysis {
 public:
  WidthAnalysis(const Graph& graph, const Precision& precision)
      : order_(topological_order(graph)), users_(graph) {
    for (const Value& node : order_) {
      const auto names = [&](const std::string& pattern) { return names_node(pattern, *node); };
      if (!node->is_leaf() && std::ranges::any_of(precision.keep_fp32, names)) wide_.exempt.insert(node);
    }
  }

  WideValues run() && {
    find_exact();
    find_multiplied();
    find_magnified();
    spread_forwards(residual_streams());
    spread_backwards();
    // These would be rounded at once.
    std::erase_if(wide_.results, [&](const Value& x) { return only_multiplied_.contains(x); });
    return std::move(wide_);
  }

 private:
  // Backwards from where masks and angles are used, since they may come from a weight or an input.
  void find_exact() {
    for (auto at = order_.rbegin(); at != order_.rend(); ++at) {
      const Node& node = **at;
      for (size_t i = 0; i < node.inputs.size(); ++i) {
        if ((wide_.exact.contains(*at) || needs_exact_input(node, i)) && is_cheap_to_keep(*node.inputs[i]))
          wide_.exact.insert(node.inputs[i]);
      }
    }
  }

  bool multiplies_halves(const Value& user, const Value& x) const {
    const auto end = user->inputs.begin() + static_cast<std::ptrdiff_t>(factors_of(*user));
    return !wide_.exempt.contains(user) && !wide_.exact.contains(user) &&
           std::find(user->inputs.begin(), end, x) != end;
  }

  void find_multiplied() {
    for (auto at = order_.rbegin(); at != order_.rend(); ++at) {
      const std::vector<Value>& users = users_.of(*at);
      const auto leads_into = [&](const ValueSet& set) {
        return [&](const Value& user) {
          return user && (only_copies(*user) ? set.contains(user) : multiplies_halves(user, *at));
        };
      };
      if (std::ranges::any_of(users, leads_into(multiplied_))) multiplied_.insert(*at);
      if (std::ranges::all_of(users, leads_into(only_multiplied_))) only_multiplied_.insert(*at);
    }
  }

  // A product does not mind that a tiny probability becomes zero, but its logarithm or reciprocal does.
  void find_magnified() {
    for (auto at = order_.rbegin(); at != order_.rend(); ++at) {
      const Node& node = **at;
      // An exponential undoes it, as in softplus.
      if (applies(node, {Fn::Log, Fn::Log1p}) || (magnified_.contains(*at) && !applies(node, {Fn::Exp}))) {
        for (const Value& input : passed_inputs(node)) magnified_.insert(input);
      } else if (node.is<op::Pointwise>()) {
        for (const Instruction& instruction : node.expr().instructions) {
          if (instruction.fn != Fn::Div) continue;
          const Instruction& divisor = node.expr().instructions[instruction.arguments[1]];
          if (divisor.fn == Fn::Operand) magnified_.insert(node.inputs[divisor.operand]);
        }
      }
    }
  }

  // What a norm reads and a sum carries on. Its readers ignore its scale, so training lets that grow.
  ValueSet residual_streams() const {
    ValueSet normalized, streams;
    for (const Value& node : order_) {
      if (resets_scale(*node)) normalized.insert(origin_of(node->inputs[0]));
    }
    for (const Value& node : order_) {
      if (!applies(*node, {Fn::Add})) continue;
      for (const Value& input : node->inputs) {
        if (normalized.contains(origin_of(input))) streams.insert(origin_of(input));
      }
    }
    return streams;
  }

  // A raw value is wide, and so is all that follows it up to a product or a norm. A steep one is wide up to
  // a value that a product reads, which has to fit a half anyway.
  void spread_forwards(ValueSet raw) {
    ValueSet narrow, steep, weights;
    for (const Value& node : order_) {
      const std::vector<Value> inputs = passed_inputs(*node);
      const auto any_in = [&](const ValueSet& set) {
        return std::ranges::any_of(inputs, [&](const Value& x) { return set.contains(x); });
      };
      if (node->is_constant || (node->is_view() && any_in(weights))) weights.insert(node);
      // Halves count only to 256 or 2048.
      const auto is_number = [](const Value& x) { return is_integer(x->dtype) || x->dtype == DType::F64; };
      const bool is_rounded = factors_of(*node) > 0 || node->is<op::Normalize>() || any_in(narrow);
      const bool is_raw =
          raw.contains(node) || any_in(raw) || sums(*node) || has_extreme_constant(*node) ||
          wide_.exempt.contains(node) ||
          (!weights.contains(node) && (!is_rounded || std::ranges::any_of(inputs, is_number)));
      if (!is_float(node->dtype)) continue;
      if (is_raw) {
        raw.insert(node);
      } else if (!weights.contains(node)) {
        narrow.insert(node);
        const bool may_round = multiplied_.contains(node) && !magnified_.contains(node);
        if ((spreads_range(*node) || any_in(steep)) && !may_round) steep.insert(node);
      }
    }
    wide_.results = std::move(raw);
    wide_.results.merge(steep);
  }

  // Rounding a value gains little where only wide values and outputs are computed from it.
  void spread_backwards() {
    for (auto at = order_.rbegin(); at != order_.rend(); ++at) {
      const Value& node = *at;
      const bool is_product = applies(*origin_of(node), {Fn::Mul});
      const auto reads_wide = [&](const Value& user) {
        if (!user || !is_float(user->dtype)) return true;
        if (sums(*user)) return is_product || !multiplied_.contains(user);
        const bool is_wide = wide_.results.contains(user) || wide_.exact.contains(user);
        return is_wide && !only_multiplied_.contains(user) && !passed_inputs(*user).empty();
      };
      const auto is_exempt = [&](const Value& user) {
        return wide_.exempt.contains(user) || (user && only_copies(*user) && feeds_exempt_.contains(user));
      };
      const std::vector<Value>& users = users_.of(node);
      if (std::ranges::any_of(users, is_exempt)) feeds_exempt_.insert(node);
      if (feeds_exempt_.contains(node) || std::ranges::all_of(users, reads_wide)) wide_.results.insert(node);
    }
  }

  std::vector<Value> order_;
  Users users_;
  WideValues wide_;
  ValueSet multiplied_, only_multiplied_;  // some or all of their readers are products of halves
  ValueSet magnified_;                     // they reach a logarithm or a divisor
  ValueSet feeds_exempt_;
};

}  // namespace

size_t factors_of(const Node& node) {
  if (node.is<op::Attention>()) return 3;
  return node.is<op::MatMul>() || node.is<op::Convolution>() ? 2 : 0;
}

bool only_copies(const Node& node) { return node.is_view() || node.is<op::Concat>() || node.is<op::Pad>(); }

WideValues find_wide_values(const Graph& graph, const Precision& precision) {
  return WidthAnalysis(graph, precision).run();
}

}  // namespace ingot::passes
