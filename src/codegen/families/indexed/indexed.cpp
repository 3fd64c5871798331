// Gathers, weighted gathers and scatters: kernels/indexed/indexed.cuh.
#include <cmath>

#include "codegen/families/map/map.h"

namespace ingot::codegen {
namespace {

constexpr Family kIndexed{"indexed/indexed.cuh", "map", false, Grouping::Light, 48};

// With the axes that no index picks from merged into one.
View with_inner_axis(const View& data, int indexed_axes) {
  std::vector<std::vector<int>> groups;
  for (int axis = 0; axis < indexed_axes; ++axis) groups.push_back({axis});
  groups.push_back(axis_range(indexed_axes, data.layout.rank()));
  return data.regrouped(groups);
}

}  // namespace

Variants lower_op(const ir::op::Gather& op, const NodeContext& context) {
  const std::vector<View> indices(context.inputs.begin() + 1, context.inputs.end());
  const int count = static_cast<int>(indices.size());
  const View data = with_inner_axis(context.inputs[0], count);
  const Size inner = data.layout.size(count);
  const int lanes = map_lanes(context.epilogue, inner);
  std::vector<int> faults;
  for (int axis = 0; axis < count; ++axis) {
    const Shape& shape = context.node->inputs[0]->shape;
    if (shape[axis] == 0) fail(ErrorKind::Compile, "it indexes axis {} of {}, which is empty", axis, shape);
    faults.push_back(context.fault(formatted("an index is out of range for axis {} of {}", axis, shape)));
  }
  const Footprint inputs =
      Footprint{.integers = count + 1}.read(data, product(context.node->shape)).read(indices);
  return lower_map(kMap, "gather", inputs, context.epilogue, lanes, [=](Writer& writer) {
    const std::string error_word = writer.error_word();
    Names statements{formatted("const Index outer = i / {0}, inner = i % {0};", writer.size(divisor(inner))),
                     "bool is_valid = true;"},
        coordinates;
    for (int axis = 0; axis < count; ++axis) {
      coordinates.push_back(formatted("c{}", axis));
      statements.push_back(
          formatted("const Index c{} = checked_index<Index>({}.lane[0], {}, {}, is_valid, {}, {});", axis,
                    writer.load(indices[axis].flattened(), {"outer"}, 1), writer.size(data.layout.size(axis)),
                    op.wrap_negative, error_word, writer.integer(faults[axis])));
    }
    coordinates.emplace_back("inner");
    statements.push_back(formatted("const auto values = {};", writer.load(data, coordinates, lanes)));
    statements.push_back(
        formatted("return each_lane<lanes>([&](int j) {{ return is_valid ? widen(values.lane[j]) : {}; }});",
                  literal(is_float(data.dtype) ? NAN : 0, data.dtype)));
    return statements;
  });
}

Variants lower_op(const ir::op::Blend& op, const NodeContext& context) {
  const int count = static_cast<int>(context.inputs.size()) - 2, rank = context.inputs[1].layout.rank();
  std::vector<View> by_tap;  // the weights, then the indices
  for (int i = 0; i <= count; ++i)
    by_tap.push_back(context.inputs[1 + i].regrouped(
        {axis_range(0, rank - op.tap_axes), axis_range(rank - op.tap_axes, rank)}));
  const View data = with_inner_axis(context.inputs[0], count);
  const Size inner = data.layout.size(count);
  const int lanes = map_lanes(context.epilogue, inner);
  const Footprint inputs = Footprint().read(data, product(context.node->shape)).read(by_tap);
  return lower_map(kIndexed, "blend", inputs, context.epilogue, lanes, [=](Writer& writer) {
    Names coordinates, arguments, inside;
    for (int axis = 0; axis < count; ++axis) {
      const std::string name = formatted("index{}", axis), index = name + "(outer, tap).lane[0]";
      writer.load_function(name, by_tap[1 + axis], {"outer", "tap"}, 1);
      coordinates.push_back(formatted("c{}", axis));
      arguments.push_back(formatted("Index({})", index));
      inside.push_back(formatted("u64({}) < {}", index, writer.size(data.layout.size(axis))));
    }
    coordinates.emplace_back("inner");
    writer.size_function("taps", by_tap[0].layout.size(1));
    writer.load_function("weight", by_tap[0], {"outer", "tap"}, 1);
    writer.load_function("data", data, coordinates, lanes);
    writer.function("bool is_inside(Index outer, Index tap)",
                    {formatted("return {};", join(inside, " && "))});
    writer.function("auto picked(Index outer, Index tap, Index inner)",
                    {formatted("return data({}, inner);", join(arguments, ", "))});
    return Names{formatted("return blend<{0}>(*this, i / {1}, i % {1});", computed_type(data.dtype),
                           writer.size(divisor(inner)))};
  });
}

Variants lower_op(const ir::op::Scatter& op, const NodeContext& context) {
  static constexpr std::array kReducers{"Assign", "Sum", "Product", "Min", "Max"};
  const Shape& shape = context.node->shape;
  const std::vector<View>& inputs = context.inputs;
  const int lanes = map_lanes(context.epilogue, shape[2]);
  return lower_map(
      kIndexed, "scatter", Footprint().read(inputs), context.epilogue, lanes, [=](Writer& writer) {
        writer.size_function("updates", inputs[1].layout.size(1));
        writer.load_function("data", inputs[0], {"batch", "row", "column"}, lanes);
        writer.load_function("update", inputs[1], {"batch", "at", "column"}, lanes);
        writer.load_function("target", inputs[2], {"batch", "at"}, 1);
        writer.load_function("order", inputs[3], {"batch", "at"}, 1);
        return Names{formatted("return scatter<{0}<{1}>>(*this, i / {3} / {2}, i / {3} % {2}, i % {3});",
                               kReducers.at(static_cast<size_t>(op.kind)), sum_type(inputs[0].dtype),
                               writer.size(divisor(shape[1])), writer.size(divisor(shape[2])))};
      });
}

}  // namespace ingot::codegen
