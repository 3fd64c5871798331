// Runs an encoder on the tokens that its padding mask marks as real. Self-attention that provably ignores the
// padding is the seed; all that follows it a token at a time is packed too, and so is all that feeds those.
// Padded positions come back as zeros, so a layer that would mix them into real results is refused.
#include <algorithm>
#include <set>

#include "ir/rules.h"
#include "passes/mask_effects.h"
#include "passes/packer.h"
#include "passes/passes.h"
#include "passes/rewrite.h"
#include "passes/views.h"

namespace ingot::passes {

using namespace ir;

namespace {

Value integer(const Size& value) { return full({}, value, DType::I64); }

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
    if (std::any_of(attentions.begin(), attentions.end(),
                    [&](const Value& node) { return effects.hides_padding(node); }))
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
  while (std::any_of(graph.symbols.begin(), graph.symbols.end(),
                     [&](const Symbol& x) { return x.name == symbol.name; }))
    symbol.name += '_';
  graph.counted.push_back({symbol, all, cast(count, DType::I32)});
  const Value flat = apply(Fn::Min, {search(reshape(so_far, {all}), iota(Size(symbol))), integer(all - 1)});
  return {is_real,
          so_far,
          {Size(symbol), cast(offsets, DType::I32), apply(Fn::Div, {flat, integer(length)}),
           apply(Fn::Fmod, {flat, integer(length)})}};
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

 private:
  [[noreturn]] static void refuse_mixing(const Node& node) {
    refuse(
        "remove_padding leaves zeros at padded positions, and this {} of {} would mix them with real tokens; "
        "multiply by the mask before it, or leave the option out",
        name_of(node.op), node.inputs[0]->shape);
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
    if (std::none_of(inputs.begin(), inputs.end(), is_partial)) return std::nullopt;
    if (const auto axes = padded_.result_axes(*node, inputs))
      return effects_.at(node, *axes, false) ? std::nullopt
                                             : axes;  // the model masks it, so the whole is right
    // Picking a token, as poolers do, is right if that one is real.
    const auto* cut = node->as<op::Slice>();
    const bool picks = cut != nullptr ? cut->axis == inputs[0].value().length && node->shape[cut->axis] == 1
                                      : node->is<op::Gather>() &&
                                            std::none_of(inputs.begin() + 1, inputs.end(), is_partial) &&
                                            !divisible(product(node->inputs[1]->shape), padded_.length);
    if (!picks) refuse_mixing(*node);
    return std::nullopt;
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

  Value make_whole(const Value& x) override {
    if (!partial_.contains(x)) return over_whole_inputs(x);
    const TokenAxes axes = partial_.at(x);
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
}

}  // namespace ingot::passes
