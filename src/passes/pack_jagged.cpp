// A model with jagged inputs is imported as if they were padded. This turns that graph into one over their
// values and offsets. Nothing is ever padded, so whatever has no meaning on sequences of different lengths is
// refused.
#include <algorithm>

#include "ir/rules.h"
#include "passes/packer.h"
#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

bool depends_on(const Size& size, const Symbol& symbol) { return contains(size.symbols(), symbol); }

Tokens tokens_of(const Jagged& jagged) {
  const Value offsets = check_offsets(jagged.offsets, jagged.tokens, jagged.length.max),
              row = iota(jagged.tokens);
  // Rows outside all sequences must not fault, and may hold anything.
  const Value sequence = search(slice(offsets, 0, 1, max(offsets->shape[0] - 2, 0)), cast(row, DType::I32));
  const Value place = apply(Fn::Sub, {row, cast(gather(offsets, {sequence}, false), DType::I64)});
  return {jagged.tokens, offsets, sequence,
          apply(Fn::Min, {apply(Fn::Max, {place, integer(0)}), integer(jagged.length.max - 1)})};
}

class JaggedPacker final : public Packer {
 public:
  JaggedPacker(const Graph& graph, const Jagged& jagged)
      : Packer({jagged.offsets->shape[0] - 1, Size(jagged.length)}, tokens_of(jagged)),
        inputs_(graph.inputs),
        length_(jagged.length) {}

  Value output(const Output& output) {
    const Value& x = output.value;
    if (!has_length(*x)) return whole(x);
    if (x->rank() < 2 || x->shape[0] != padded_.batch || x->shape[1] != padded_.length)
      refuse("output '{}' is {}; a jagged output must be [batch, length, ...]", output.name, x->shape);
    const Value rows = packed(x, PaddedBatch::axes_in(x->shape, 0, 1));
    return reshaped(rows, {rows->shape.begin() + 1, rows->shape.end()});
  }

  // What the rules that make a node have let through: a length among its numbers.
  void check(const Node& node) const {
    const std::vector<Size> sizes = sizes_in(node);
    if (std::ranges::any_of(sizes, [&](const Size& size) { return depends_on(size, length_); }))
      refuse_jagged(node);
  }

 private:
  bool has_length(const Node& node) const {
    return std::ranges::any_of(node.shape, [&](const Size& size) { return depends_on(size, length_); });
  }

  [[noreturn]] void refuse_jagged(const Node& node) const {
    const LayerScope scope(node.layers);
    refuse(
        "this {} of {} needs '{}' to be one number, but it is jagged. Along it Ingot has attention without a "
        "mask, sum, "
        "mean, amin and amax; for anything else, pad the input",
        name_of(node.op), node.inputs.empty() ? node.shape : node.inputs[0]->shape, length_.name);
  }

  Value pack_specially(const Value& x, TokenAxes axes) override {
    if (x->is<op::Input>() && axes == PaddedBatch::axes_in(x->shape, 0, 1)) {
      const auto same = [&](const Value& input) {
        return input->as<op::Input>()->name == x->as<op::Input>()->name;
      };
      const Value values = *std::ranges::find_if(inputs_, same);
      Shape shape = values->shape;
      shape.insert(shape.begin(), 1);
      return reshape(values, shape);
    }
    // A table of positions, cut to the length.
    if (const auto* cut = x->as<op::Slice>(); cut != nullptr && cut->axis == axes.length && cut->start == 0 &&
                                              cut->step == 1 && axes.batch != axes.length &&
                                              !has_length(*x->inputs[0])) {
      return gather_tokens(whole(x->inputs[0]), axes);
    }
    const bool attends = x->is<op::Attention>() && x->inputs.size() == 3 &&
                         x->inputs[1]->shape[2] == padded_.length && x->shape[0] == padded_.batch &&
                         axes == PaddedBatch::axes_in(x->shape, 0, 2);
    return attends ? pack_attention(x, length_.max) : nullptr;
  }

  // Null unless `x` reduces the length alone, and has the batch first.
  Value pool(const Value& x) {
    const auto* reduce = x->as<op::Reduce>();
    if (reduce == nullptr || reduce->axes.size() != 1 || !is_float(x->dtype) ||
        reduce->kind == Reduction::Product)
      return nullptr;
    const Value& input = x->inputs[0];
    const int axis = reduce->axes[0];
    if (axis == 0 || input->shape[0] != padded_.batch || input->shape[axis] != padded_.length ||
        has_length(*x))
      return nullptr;
    const Value rows = permuted(packed(input, PaddedBatch::axes_in(input->shape, 0, axis)),
                                tokens_first(x->rank(), {0, axis}));
    const Value pooled = reduce_sequences(
        reduce->kind, reshaped(rows, {rows->shape.begin() + 1, rows->shape.end()}), tokens_.offsets);
    return reshaped(stored_as(pooled, x->dtype), x->shape);
  }

  Value make_whole(const Value& x) override {
    if (Value pooled = pool(x)) return pooled;
    if (has_length(*x) ||
        std::ranges::any_of(x->inputs, [&](const Value& input) { return has_length(*input); }))
      refuse_jagged(*x);
    return over_whole_inputs(x);
  }

  std::vector<Value> inputs_;
  Symbol length_;
};

}  // namespace

void pack_jagged(Graph& graph) {
  if (!graph.jagged) return;
  const Symbol length = graph.jagged->length;
  for (const Guard& guard : graph.guards) {
    if (depends_on(guard.condition.margin, length))
      refuse("the model needs {}, but '{}' is jagged; narrow its Dim so that this always holds", guard.text,
             length.name);
  }
  simplify(graph);
  const LayerScope scope({graph.jagged->offsets->as<op::Input>()->name});
  JaggedPacker packer(graph, *graph.jagged);
  for (Output& output : graph.outputs) output.value = packer.output(output);
  for (const Value& node : topological_order(graph)) packer.check(*node);
  std::erase(graph.symbols, length);
  graph.jagged.reset();
}

}  // namespace ingot::passes
