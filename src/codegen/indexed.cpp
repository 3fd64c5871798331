// Weighted gathers and scatters: kernels/indexed.cuh.
#include "codegen/map.h"

namespace ingot::codegen {

Variants lower_blend(const Site& site) {
  const int count = static_cast<int>(site.inputs.size()) - 2, rank = site.inputs[1].layout.rank();
  const int outer_axes = rank - site.node->as<ir::op::Blend>()->tap_axes;
  const auto by_tap = [&](const View& view) {
    return view.regrouped({axis_range(0, outer_axes), axis_range(outer_axes, rank)});
  };
  std::vector<std::vector<int>> groups;
  for (int axis = 0; axis < count; ++axis) groups.push_back({axis});
  groups.push_back(axis_range(count, site.inputs[0].layout.rank()));
  const View data = site.inputs[0].regrouped(groups), weights = by_tap(site.inputs[1]);
  const Size inner = data.layout.size(count);
  const int lanes = map_lanes(site.finish, inner);

  Writer writer;
  Names coordinates, arguments, inside;
  for (int axis = 0; axis < count; ++axis) {
    const std::string name = formatted("index{}", axis), index = name + "(outer, tap).lane[0]";
    writer.load_function(name, by_tap(site.inputs[2 + axis]), {"outer", "tap"}, 1);
    coordinates.push_back(formatted("c{}", axis));
    arguments.push_back(formatted("Index({})", index));
    inside.push_back(formatted("u64({}) < {}", index, writer.size(data.layout.size(axis))));
  }
  coordinates.emplace_back("inner");
  writer.size_function("taps", weights.layout.size(1));
  writer.load_function("weight", weights, {"outer", "tap"}, 1);
  writer.load_function("data", data, coordinates, lanes);
  writer.function("bool is_inside(Index outer, Index tap)", {formatted("return {};", join(inside, " && "))});
  writer.function("auto picked(Index outer, Index tap, Index inner)",
                  {formatted("return data({}, inner);", join(arguments, ", "))});
  return finish_map(writer, "blend", "indexed.cuh", site.finish, lanes,
                    {formatted("return blend<{0}>(*this, i / {1}, i % {1});", computed_type(data.dtype),
                               writer.size(divisor(inner)))});
}

Variants lower_scatter(const Site& site) {
  static const Names kReducers{"Assign", "Sum", "Product", "Min", "Max"};
  const Shape& shape = site.node->shape;
  const int lanes = map_lanes(site.finish, shape[2]);
  Writer writer;
  writer.size_function("updates", site.inputs[1].layout.size(1));
  writer.load_function("data", site.inputs[0], {"batch", "row", "column"}, lanes);
  writer.load_function("update", site.inputs[1], {"batch", "at", "column"}, lanes);
  writer.load_function("target", site.inputs[2], {"batch", "at"}, 1);
  writer.load_function("order", site.inputs[3], {"batch", "at"}, 1);
  return finish_map(writer, "scatter", "indexed.cuh", site.finish, lanes,
                    {formatted("return scatter<{0}<{1}>>(*this, i / {3} / {2}, i / {3} % {2}, i % {3});",
                               kReducers.at(static_cast<size_t>(site.node->as<ir::op::Scatter>()->kind)),
                               sum_type(site.inputs[0].dtype), writer.size(divisor(shape[1])),
                               writer.size(divisor(shape[2])))});
}

}  // namespace ingot::codegen
