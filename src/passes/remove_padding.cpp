// Runs an encoder on the tokens that its padding mask marks as real. Self-attention that provably ignores the
// padding is the seed; all that follows it a token at a time is packed too, and so is all that feeds those.
// Padded positions come back as zeros, so a layer that would mix them into real results is refused.
// What depends on the mask's values, such as whether a pooler picks a real token, is checked in each run.
//
// It assumes that activations are far smaller than 10000, where a model adds that much to hide a token, and
// that those at padded positions are finite, where it multiplies them by zero.
#include <algorithm>
#include <set>

#include "ir/rules.h"
#include "passes/mask_effects.h"
#include "passes/packer.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

// Self-attention is told from cross-attention by the inputs that its queries and keys come from.
std::set<Value> self_attentions(const std::vector<Value>& order) {
  std::unordered_map<Value, std::set<Value>> sources;
  std::set<Value> found;
  for (const Value& node : order) {
    std::set<Value>& own = sources[node];
    if (node->is<op::Input>()) own.insert(node);
    for (const Value& input : node->inputs) own.insert(sources[input].begin(), sources[input].end());
    if (node->is<op::Attention>() && sources[node->inputs[0]] == sources[node->inputs[1]] &&
        node->shape[2] == node->inputs[1]->shape[2]) {
      found.insert(node);
    }
  }
  return found;
}

Value find_mask(const Graph& graph, const std::set<Value>& attentions) {
  for (const Value& input : graph.inputs) {
    if (input->rank() != 2 || input->shape[1].max() < 2) continue;
    MaskEffects effects(input);
    if (std::ranges::any_of(attentions, [&](const Value& node) { return effects.hides_padding(node); }))
      return input;
  }
  fail(ErrorKind::Compile,
       "remove_padding found no self-attention that an input of [batch, length] masks with zeros; give the "
       "model "
       "its attention_mask among the examples, or leave the option out");
}

// The order of the real tokens.
struct Numbering {
  Value is_real, real_so_far;  // [batch, length]; the second counts through the whole batch, inclusively
  Value may_be_picked;         // likewise. A sequence without tokens is padding as a whole, so none is wrong
  Tokens tokens;
};

Numbering number_tokens(Graph& graph, const Value& mask) {
  const Size batch = mask->shape[0], length = mask->shape[1], all = batch * length;
  if (all.max() > INT32_MAX) refuse("there may be {} tokens; the limit is {}", all.max(), INT32_MAX);
  const Value is_real = cast(mask, DType::Bool), ones = cast(is_real, DType::I64);
  const Value lengths = reshape(reduce(Reduction::Sum, ones, {1}), {batch});
  const Value offsets = pad(scan(Reduction::Sum, lengths, 0), {1}, {0}, 0);
  const Value so_far =
      apply(Fn::Add, {scan(Reduction::Sum, ones, 1), reshape(slice(offsets, 0, 0, batch), {batch, 1})});
  // At least one, so that padded positions have a row to read and discard.
  const Value count =
      apply(Fn::Min, {apply(Fn::Max, {slice(offsets, 0, batch, 1), integer(1)}), integer(all)});

  Symbol symbol{"real_tokens", std::min<int64_t>(all.min(), 1), all.max()};
  while (std::ranges::any_of(graph.symbols, [&](const Symbol& x) { return x.name == symbol.name; }))
    symbol.name += '_';
  graph.counted.push_back({symbol, all, cast(count, DType::I32)});
  const Value flat = apply(Fn::Min, {search(reshape(so_far, {all}), iota(Size(symbol))), integer(all - 1)});
  return {is_real,
          so_far,
          apply(Fn::Or, {is_real, reshape(apply(Fn::Equal, {lengths, integer(0)}), {batch, 1})}),
          {Size(symbol), cast(offsets, DType::I32), apply(Fn::Div, {flat, integer(length)}),
           apply(Fn::Fmod, {flat, integer(length)})}};
}

Value holds_only_flags(const Value& mask) {
  const auto is = [&](int flag) { return apply(Fn::Equal, {mask, full({}, Size(flag), mask->dtype)}); };
  return checked(apply(Fn::Or, {is(0), is(1)}),
                 formatted("input '{}' must hold only 0 and 1", mask->as<op::Input>()->name));
}

bool reads_an_input(const std::vector<Value>& values) {
  const std::vector<Value> order = topological_order({.checks = values});
  return std::ranges::any_of(order, [](const Value& x) { return x->is<op::Input>(); });
}

// Whether the lowest of its elements along that axis make no difference to it.
bool ignores_low_elements(const Node& node, int axis) {
  const auto* reduce = node.as<op::Reduce>();
  const auto* norm = node.as<op::Normalize>();
  if (reduce != nullptr && reduce->kind != Reduction::Max && reduce->kind != Reduction::ArgMax) return false;
  if (reduce == nullptr && (norm == nullptr || norm->kind != op::Normalize::Kind::Softmax)) return false;
  const std::vector<int>& axes = reduce != nullptr ? reduce->axes : norm->axes;
  return contains(axes, axis);
}

// False for `x / norm * mask`, say, where the zeros that stand in for padded tokens would give a NaN.
bool is_finite_at_zero(const Expr& expr) {
  return expr.all_of([](const Instruction& instruction) {
    return !is_float(instruction.dtype) || instruction.fn <= Fn::Trunc ||
           (instruction.fn >= Fn::Add && instruction.fn <= Fn::Max) || instruction.fn == Fn::Select;
  });
}

class PaddingRemover final : public Packer {
 public:
  PaddingRemover(const Value& mask, Numbering numbering, std::set<Value> attentions)
      : Packer({mask->shape[0], mask->shape[1]}, numbering.tokens),
        numbering_(std::move(numbering)),
        attentions_(std::move(attentions)),
        effects_(mask) {}

  // In order, which keeps the recursion shallow.
  void visit(const Value& node) {
    const LayerScope scope(node->layers);
    if (const auto axes = node->is<op::Attention>() ? follow_attention(node) : follow(node)) {
      packed(node, partial_[node] = *axes);
    } else {
      whole(node);
    }
  }

  using Packer::whole;
  std::vector<Value> checks;

 private:
  [[noreturn]] static void refuse_mixing(const Node& node) {
    refuse(
        "remove_padding leaves zeros at padded positions, and this {} of {} would mix them with real tokens; "
        "multiply by the mask before it, or leave the option out",
        name_of(node.op), node.inputs[0]->shape);
  }

  // `flags` is [batch, length]. The result broadcasts to `x`.
  static Value along_tokens(const Value& flags, const Node& x, TokenAxes axes) {
    const std::vector<int> order = tokens_first(x.rank(), axes);
    Shape arranged;
    for (const int axis : order)
      arranged.push_back(axis == axes.batch || axis == axes.length ? x.shape[axis] : 1);
    return permuted(reshaped(flags, arranged), inverse(order));
  }

  // Where the node's inputs that are right only at real tokens have those.
  InputAxes partial_inputs(const Node& node) const {
    return transformed(node.inputs, [&](const Value& x) {
      return partial_.contains(x) ? std::optional(partial_.at(x)) : std::nullopt;
    });
  }

  std::optional<TokenAxes> follow_attention(const Value& node) {
    const InputAxes inputs = partial_inputs(*node);
    const TokenAxes rows = PaddedBatch::axes_in(node->shape, 0, 2);
    const bool hides = effects_.hides_padding(node);
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i] && (inputs[i] != rows || (i > 0 && !hides) || i > 2)) refuse_mixing(*node);
    }
    return inputs[0] || (hides && attentions_.contains(node)) ? std::optional(rows) : std::nullopt;
  }

  // Where the node has tokens, if it is right only at the real ones.
  std::optional<TokenAxes> follow(const Value& node) {
    const InputAxes inputs = partial_inputs(*node);
    const auto is_partial = [](const auto& axes) { return axes.has_value(); };
    if (std::ranges::none_of(inputs, is_partial)) return std::nullopt;
    if (const auto axes = padded_.result_axes(*node, inputs)) {
      const bool is_masked = effects_.at(node, *axes, false).exact().has_value();  // so the whole is right
      if (is_masked) masked_[node] = *axes;
      return is_masked ? std::nullopt : axes;
    }
    if (std::any_of(inputs.begin() + 1, inputs.end(), is_partial)) refuse_mixing(*node);
    const TokenAxes axes = inputs[0].value();
    if (!ignores_low_elements(*node, axes.length) || !effects_.at(node->inputs[0], axes, false).is_low())
      check_picks(node, axes);
    return std::nullopt;
  }

  // Picking tokens, as poolers do, is right if they are real. A node that picks many at fixed places, as the
  // steps of a recurrent layer do, would fail that check on any padded batch.
  void check_picks(const Value& node, TokenAxes axes) {
    constexpr int kMostPicks = 4;
    const Value& x = node->inputs[0];
    Value allowed = along_tokens(numbering_.may_be_picked, *x, axes);
    Shape shape = allowed->shape;

    std::vector<Value> indices(node->inputs.begin() + 1, node->inputs.end());
    const auto* cut = node->as<op::Slice>();
    if (cut != nullptr && cut->axis == axes.length && node->shape[cut->axis] == 1) {
      if (!contains(places_, cut->start)) places_.push_back(cut->start);
      if (std::ssize(places_) > kMostPicks) refuse_mixing(*node);
      allowed = slice(allowed, cut->axis, cut->start, 1);
    } else if (node->is<op::Gather>() && axes.length < std::ssize(indices)) {
      const Condition is_few = at_most(product(node->shape) * padded_.length, product(x->shape) * kMostPicks);
      const bool grows = !padded_.length.is_constant() && divisible(product(node->shape), padded_.length);
      if ((grows || is_few.never()) && !reads_an_input(indices)) refuse_mixing(*node);
      std::copy_n(x->shape.begin(), indices.size(), shape.begin());
      for (Value& index : indices) index = whole(index);
      allowed = gather(broadcast(allowed, shape), indices, node->as<op::Gather>()->wrap_negative);
    } else {
      refuse_mixing(*node);
    }
    checks.push_back(
        checked(allowed,
                "it reads a token that is padding, which remove_padding does not compute; pad on "
                "the other side, or leave the option out"));
  }

  Value pack_specially(const Value& x, TokenAxes axes) override {
    if (!x->is<op::Attention>() || !partial_.contains(x) || partial_.at(x) != axes) return nullptr;
    if (attentions_.contains(x) && effects_.hides_padding(x)) {
      // A mask may have holes, which keep the order of the tokens but not their distances.
      const Value unmasked = effects_.among_real_tokens(x);
      const Band& band = unmasked->as<op::Attention>()->band;
      if (unmasked->inputs.size() == 3 && band.before <= 0 && band.after <= 0)
        return pack_attention(unmasked, padded_.length);
    }
    return gather_tokens(over_whole_inputs(x), axes);
  }

  // For a node whose values at padded positions the mask decides.
  Value masked_whole(const Value& x, TokenAxes axes) {
    const Value result = over_whole_inputs(x);
    const auto* pointwise = x->as<op::Pointwise>();
    if (pointwise == nullptr || !is_float(x->dtype) || is_finite_at_zero(pointwise->expr)) return result;
    const Value padding = full({}, effects_.at(x, axes, false).value.value(), x->dtype);
    return apply(Fn::Select, {along_tokens(numbering_.is_real, *x, axes), result, padding});
  }

  Value make_whole(const Value& x) override {
    if (masked_.contains(x)) return masked_whole(x, masked_.at(x));
    if (!partial_.contains(x)) return over_whole_inputs(x);
    const TokenAxes axes = partial_.at(x);
    if (effects_.at(x, axes, false).is_low()) return masked_whole(x, axes);  // zeros would not be
    const std::vector<int> order = tokens_first(x->rank(), axes);
    const Shape arranged = permute(x, order)->shape;
    Shape rest(arranged.begin() + (axes.batch < 0 || axes.batch == axes.length ? 1 : 2), arranged.end());
    rest.insert(rest.begin(), tokens_.count);
    const Value index = apply(Fn::Max, {apply(Fn::Sub, {numbering_.real_so_far, integer(1)}), integer(0)});
    const Value rows = gather(reshaped(permuted(packed(x, axes), order), rest), {index}, false);
    Shape each = index->shape;
    each.resize(rows->rank(), 1);
    const Value zeroed =
        apply(Fn::Select, {reshaped(numbering_.is_real, each), rows, full({}, Size(0), x->dtype)});
    return permuted(reshaped(zeroed, arranged), inverse(order));
  }

  Numbering numbering_;
  std::set<Value> attentions_;
  MaskEffects effects_;
  std::unordered_map<Value, TokenAxes> partial_;  // the values that are right only at real tokens
  std::unordered_map<Value, TokenAxes> masked_;
  Shape places_;  // of the tokens that slices pick
};

}  // namespace

void remove_padding(Graph& graph) {
  const std::vector<Value> order = topological_order(graph);
  const std::set<Value> attentions = self_attentions(order);
  const Value mask = find_mask(graph, attentions);
  const LayerScope scope({"remove_padding"});
  PaddingRemover remover(mask, number_tokens(graph, mask), attentions);
  for (const Value& node : order) remover.visit(node);
  for (Output& output : graph.outputs) output.value = remover.whole(output.value);
  for (Value& check : graph.checks) check = remover.whole(check);
  if (mask->dtype != DType::Bool) graph.checks.push_back(holds_only_flags(mask));
  graph.checks.insert(graph.checks.end(), remover.checks.begin(), remover.checks.end());
}

}  // namespace ingot::passes
