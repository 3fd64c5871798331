// Gathers, weighted gathers and scatters: kernels/indexed/indexed.cuh and scatter.cuh.
#include <algorithm>
#include <cmath>

#include "codegen/families/map/map.h"
#include "ir/bounds.h"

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

// An iota that stays within the axis needs no check. Nor does a clamped index, unless it may be stale.
bool is_in_range(const ir::Value& value, const View& index, const Size& size, bool is_counted) {
  if (!is_counted && ir::bounds_of(value).lie_within(0, static_cast<double>(size.min() - 1))) return true;
  const Layout& layout = index.layout;
  const auto ascends = [](const Axis& axis) {
    return std::ranges::all_of(axis, [](const Mode& mode) { return mode.stride.min() >= 0; });
  };
  return index.is_iota() && layout.offset.min() >= 0 && std::ranges::all_of(layout.axes, ascends) &&
         at_most(layout.offset + layout.span(), size).always();
}

struct Gather {
  View data;
  std::vector<View> indices;
  std::vector<int> faults;  // for each index; 0 if it needs no check
  bool wrap_negative;
  bool by_lane;  // each lane has indices of its own; otherwise the lanes run along the data's inner axis

  Names render(Writer& writer, int lanes) const {
    const int count = static_cast<int>(indices.size());
    const std::string error_word = writer.error_word(), lane = by_lane ? "j" : "0";
    Names statements{formatted("const Index outer = i / {0}, inner = i % {0};",
                               writer.size(divisor(data.layout.size(count))))};
    Names checks{"bool is_valid = true;"}, coordinates;
    for (int axis = 0; axis < count; ++axis) {
      coordinates.push_back(formatted("c{}", axis));
      statements.push_back(formatted("const auto index{} = {};", axis,
                                     writer.load(indices[axis].flattened(), {"outer"}, by_lane ? lanes : 1)));
      const std::string index = formatted("index{}.lane[{}]", axis, lane);
      checks.push_back(
          faults[axis] == 0
              ? formatted("const Index c{} = Index({});", axis, index)
              : formatted("const Index c{} = checked_index<Index>({}, {}, {}, is_valid, {}, {});", axis,
                          index, writer.size(data.layout.size(axis)), wrap_negative, error_word,
                          writer.integer(faults[axis])));
    }
    coordinates.emplace_back("inner");
    checks.push_back(
        formatted("const auto values = {};", writer.load(data, coordinates, by_lane ? 1 : lanes)));
    if (!by_lane) statements.insert(statements.end(), checks.begin(), checks.end());
    statements.push_back(formatted("return each_lane<{}>([&](int j) {{", lanes));
    for (size_t i = 0; by_lane && i < checks.size(); ++i) statements.push_back("  " + checks[i]);
    statements.push_back(formatted("  return is_valid ? widen(values.lane[{}]) : {};", by_lane ? "0" : "j",
                                   literal(is_float(data.dtype) ? NAN : 0, data.dtype)));
    statements.emplace_back("});");
    return statements;
  }
};

std::string reducer_of(const ir::op::Scatter& op, DType dtype) {
  constexpr std::array kReducers{"Assign", "Sum", "Product", "Min", "Max"};
  return formatted("{}<{}>", kReducers.at(static_cast<size_t>(op.kind)), sum_type(dtype));
}

Variants scatter_in_order(const ir::op::Scatter& op, const NodeContext& context) {
  constexpr int kWarps = 8, kMostAhead = 8;
  const Shape& shape = context.node->shape;
  const std::vector<View>& inputs = context.inputs;
  const Size elements = shape[1] * shape[2], updates = inputs[1].layout.size(1);
  const Epilogue epilogue = context.epilogue.regrouped({{0}, {1, 2}});
  const int lanes = widest_lanes({epilogue.result}, shape[2] == 1 ? shape[1] : shape[2]),
            rows = shape[2] == 1 ? lanes : 1;
  const int fault = context.fault(formatted("an index is out of range for {}", op.sides));
  const auto members = [=](Writer& writer) {
    writer.alias("Reducer", reducer_of(op, inputs[0].dtype));
    writer.constant("rows", rows);
    writer.constant("ahead", std::clamp<int64_t>(blocks_of(updates.max(), 32), 1, kMostAhead));
    writer.lanes(lanes);
    writer.size_function("batches", shape[0]);
    writer.size_function("elements", elements);
    writer.size_function("width", shape[2]);
    writer.size_function("updates", updates);
    writer.load_function("data", inputs[0].regrouped({{0}, {1, 2}}), {"batch", "i"}, lanes);
    writer.load_function("update", inputs[1], {"batch", "at", "column"}, lanes / rows);
    Names statements{"Index row = 0;"};
    for (size_t i = 0; i < op.sides.size(); ++i) {
      statements.push_back(formatted(
          "row = row * {0} + wrapped_index<Index>({1}.lane[0], {0}, {2}, is_valid);",
          writer.size(op.sides[i]), writer.load(inputs[2 + i], {"batch", "at"}, 1), op.wrap_negative));
    }
    statements.emplace_back("return row;");
    writer.function("Index target(Index batch, Index at, bool& is_valid)", statements);
    const std::string word = writer.error_word();
    writer.function("void report_index()", {formatted("report_fault({}, {});", word, writer.integer(fault))});
    render_epilogue(writer, epilogue, {"batch", "i"}, lanes);
  };
  return untuned({"indexed/scatter.cuh", "scatter_in_order", false, Grouping::Light, 48}, "scatter",
                 Footprint{.integers = 2}.read(inputs).finish(epilogue),
                 {ceil_div(shape[0] * ceil_div(elements, 32 * lanes), kWarps), 32 * kWarps}, members);
}

}  // namespace

Variants lower_op(const ir::op::Gather& op, const NodeContext& context) {
  const int count = static_cast<int>(context.inputs.size()) - 1;
  const Shape& shape = context.node->inputs[0]->shape;
  const Size elements = product(context.node->shape);
  Gather gather{with_inner_axis(context.inputs[0], count),
                {context.inputs.begin() + 1, context.inputs.end()},
                {},
                op.wrap_negative};
  for (int axis = 0; axis < count; ++axis) {
    if (shape[axis] == 0) fail(ErrorKind::Compile, "it indexes axis {} of {}, which is empty", axis, shape);
    gather.faults.push_back(
        is_in_range(context.node->inputs[1 + axis], gather.indices[axis], shape[axis],
                    context.epilogue.live.has_value())
            ? 0
            : context.fault(formatted("an index is out of range for axis {} of {}", axis, shape)));
  }
  // Few elements are better spread over more threads. Past a count, indices hold anything.
  const Size inner = gather.data.layout.size(count);
  gather.by_lane = inner == 1 && !context.epilogue.live &&
                   elements.max() > int64_t{context.machine.multiprocessors()} * 2048;
  const Size unit = gather.by_lane ? elements : inner;
  return lower_elements("gather",
                        {Footprint{.integers = count + 1}.read(gather.data, elements).read(gather.indices),
                         unit, [gather](Writer& writer, int lanes) { return gather.render(writer, lanes); }},
                        context.epilogue, map_lanes(context.epilogue, unit));
}

Variants lower_op(const ir::op::Blend& op, const NodeContext& context) {
  const int count = static_cast<int>(context.inputs.size()) - 2, rank = context.inputs[1].layout.rank();
  std::vector<View> by_tap;  // the weights, then the indices
  for (int i = 0; i <= count; ++i)
    by_tap.push_back(context.inputs[1 + i].regrouped(
        {axis_range(0, rank - op.tap_axes), axis_range(rank - op.tap_axes, rank)}));
  View data = with_inner_axis(context.inputs[0], count);
  const Size inner = data.layout.size(count);
  const int lanes = map_lanes(context.epilogue, inner);
  // Lanes share their indices. Where the taps read the data several times over, it pays to put them side by
  // side.
  const int64_t reads = (product(context.node->shape) * by_tap[0].layout.size(1)).max();
  if (lanes > 1 && !is_vector(data.layout, count, lanes) &&
      reads >= std::max<int64_t>(2 * product(data.layout.shape()).max(), 1 << 22))
    data = with_inner_axis(context.copy(context.inputs[0], dense(context.inputs[0].layout.shape())), count);
  const Footprint inputs = Footprint().read(data, product(context.node->shape)).read(by_tap);
  return lower_map(kIndexed, "blend", inputs, context.epilogue, lanes, [=](Writer& writer) {
    Names coordinates, arguments, inside;
    for (int axis = 0; axis < count; ++axis) {
      const std::string name = formatted("index{}", axis), index = name + "(outer, tap).lane[0]";
      writer.load_function(name, by_tap[1 + axis], {"outer", "tap"}, 1);
      coordinates.push_back(formatted("c{}", axis));
      arguments.push_back(formatted("Index({})", index));
      inside.push_back(formatted("(u64({}) < {})", index, writer.size(data.layout.size(axis))));
    }
    coordinates.emplace_back("inner");
    writer.size_function("taps", by_tap[0].layout.size(1));
    writer.load_function("weight", by_tap[0], {"outer", "tap"}, 1);
    writer.load_function("data", data, coordinates, lanes);
    writer.function("bool is_inside(Index outer, Index tap)", {formatted("return {};", join(inside, " & "))});
    writer.function("auto picked(Index outer, Index tap, Index inner)",
                    {formatted("return data({}, inner);", join(arguments, ", "))});
    return Names{formatted("return blend<{0}>(*this, i / {1}, i % {1});", computed_type(data.dtype),
                           writer.size(divisor(inner)))};
  });
}

Variants lower_op(const ir::op::Scatter& op, const NodeContext& context) {
  if (!op.sides.empty()) return scatter_in_order(op, context);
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
        return Names{formatted("return scatter<{0}>(*this, i / {2} / {1}, i / {2} % {1}, i % {2});",
                               reducer_of(op, inputs[0].dtype), writer.size(divisor(shape[1])),
                               writer.size(divisor(shape[2])))};
      });
}

}  // namespace ingot::codegen
