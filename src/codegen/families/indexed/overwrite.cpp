#include "codegen/families/indexed/overwrite.h"

#include <algorithm>

#include "codegen/render/epilogue.h"

namespace ingot::codegen {
namespace {

// Whether it counts up by one from some start, as the positions of new tokens do.
bool counts_up(const ir::Value& x) {
  if (x->is<ir::op::Iota>()) return true;
  if (!x->is<ir::op::Pointwise>()) return false;
  const auto is_repeated = [](const ir::Value& input) { return input->is<ir::op::Broadcast>(); };
  // By how much each value rises from one element to the next.
  using Rise = std::optional<int>;
  const std::vector<Rise> rises = transformed(x->inputs, [&](const ir::Value& input) {
    return is_repeated(input) ? Rise(0) : counts_up(input) ? Rise(1) : std::nullopt;
  });
  return ir::interpret(x->expr(), rises,
                       [](const ir::Instruction& each, const std::vector<Rise>& of) -> Rise {
                         if (std::ranges::all_of(of, [](const Rise& rise) { return rise == 0; })) return 0;
                         return each.fn == ir::Fn::Add && each.dtype == DType::I64 && of[0] && of[1]
                                    ? Rise(*of[0] + *of[1])
                                    : std::nullopt;
                       }) == 1;
}

Variants kernel_of(const Slices& slices) {
  constexpr int kThreads = 256;
  const int axis = slices.op.axis;
  const std::vector groups{axis_range(0, axis), {axis}, axis_range(axis + 1, slices.data.layout.rank())};
  const View data = slices.data.regrouped(groups), updates = slices.updates.regrouped(groups);
  const Size elements = product(updates.layout.shape());
  const int lanes = widest_lanes({data}, data.layout.size(2));
  // Reading the data orders it after the step that wrote the rest.
  Footprint footprint = Footprint{.integers = 2}.read(updates).read(slices.indices).read(data, 0);
  footprint.accesses.push_back({data, true, bytes_for(data.dtype, elements)});
  return untuned({"indexed/overwrite.cuh", "overwrite", false, Grouping::Light, 48}, "overwrite", footprint,
                 {ceil_div(elements, kThreads * lanes), kThreads}, [=](Writer& writer) {
                   const Names coordinates{"outer", "slice", "inner"};
                   writer.flag("has_distinct_indices", slices.has_distinct_indices);
                   writer.lanes(lanes);
                   writer.size_function("elements", elements);
                   writer.size_function("slices", divisor(updates.layout.size(1)));
                   writer.size_function("inner", divisor(updates.layout.size(2)));
                   writer.load_function("update", updates, coordinates, lanes);
                   slices.render_places(writer);
                   writer.write_function(data, coordinates, lanes);
                 });
}

}  // namespace

void Slices::render_places(Writer& writer) const {
  const std::string index = writer.load(indices, {"slice"}, 1), size = writer.size(data.layout.size(op.axis)),
                    error_word = writer.error_word();
  writer.function("Index place_of(Index slice, bool& is_valid)",
                  {formatted("return checked_index<Index>({}.lane[0], {}, {}, is_valid, {}, {});", index,
                             size, op.wrap_negative, error_word, writer.integer(fault))});
}

Overwrite::Overwrite(const Slices& slices) : Described(kernel_of(slices)), Slices(slices) {}

Variants lower_op(const ir::op::Overwrite& op, const NodeContext& context) {
  const View& data = context.epilogue.result;
  const Size count = context.inputs[2].layout.size(0), size = data.layout.size(op.axis);
  const int fault = context.fault(
      formatted("an index is out of range for dimension {} of a state with {} entries there", op.axis, size));
  const bool is_distinct = count.max() <= 1 || (counts_up(context.node->inputs[2]) &&
                                                (!op.wrap_negative || at_most(count, size).always()));
  return only<Overwrite>(Slices{op, data, context.inputs[1], context.inputs[2], fault, is_distinct});
}

}  // namespace ingot::codegen
