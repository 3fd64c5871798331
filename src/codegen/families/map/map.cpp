#include "codegen/families/map/map.h"

#include <algorithm>

namespace ingot::codegen {
namespace {

constexpr int kThreads = 256;

// A store to part of a sector makes L2 fetch the rest. So where the result interleaves short runs, as the
// rows of a stem's image, threads follow its memory.
void follow_memory(Writer& writer, const Epilogue& epilogue) {
  const Axis modes = epilogue.result.flattened().layout.axes[0];
  if (epilogue.live || modes.size() < 2 || modes.back().stride != 1 ||
      modes.back().size.max() * size_of(epilogue.result.dtype) >= kSectorBytes)
    return;
  std::vector<int> order = axis_range(0, static_cast<int>(modes.size()));
  std::stable_sort(order.begin(), order.end() - 1,
                   [&](int a, int b) { return modes[a].stride.max() > modes[b].stride.max(); });
  Axis digits;
  for (const int mode : order) digits.push_back(modes[mode]);
  Names terms;
  for (size_t i = 0; i < order.size(); ++i) {
    Size inner = 1;
    for (size_t later = order[i] + 1; later < modes.size(); ++later) inner = inner * modes[later].size;
    terms.push_back(formatted("{} * {}", writer.digit("i", digits, i), writer.size(inner)));
  }
  writer.function("Index element_at(Index i)", {formatted("return {};", join(terms, " + "))});
}

// If the result is contiguous along another axis than its last, the same work with the axes in its order.
Epilogue in_order_of_result(const Epilogue& epilogue) {
  const Axis modes = epilogue.result.flattened().layout.axes[0];
  const auto is_contiguous = [](const Mode& mode) { return mode.stride == 1; };
  if (epilogue.live || std::ranges::none_of(modes, is_contiguous) || is_contiguous(modes.back()))
    return epilogue;
  const std::optional<Epilogue> split =
      epilogue.reshaped(transformed(modes, [](const Mode& mode) { return mode.size; }));
  if (!split) return epilogue;
  std::vector<int> order = axis_range(0, static_cast<int>(modes.size()));
  std::ranges::stable_sort(order,
                           [&](int a, int b) { return modes[a].stride.max() > modes[b].stride.max(); });
  return split->regrouped(transformed(order, [](int axis) { return std::vector{axis}; }));
}

// Statements that return `width` elements of the result, from `i + lane` on.
Names render_padded(Writer& writer, const ir::op::Pad& pad, const View& input, const Shape& shape,
                    int width) {
  Axis digits;
  for (const Size& size : shape) digits.push_back({size, 0});
  Names statements, coordinates, inside{"true"};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    coordinates.push_back(formatted("c{}", axis));
    const std::string lane = axis + 1 == shape.size() ? " + lane" : "";
    statements.push_back(formatted("const Index c{} = {}{} - {};", axis, writer.digit("i", digits, axis),
                                   lane, writer.size(pad.before[axis])));
    const Size size = input.layout.size(static_cast<int>(axis));
    if (size != shape[axis]) inside.push_back(formatted("c{} < {}", axis, writer.size(size)));
  }
  statements.push_back(formatted("if (!({})) return splat<{}>({});", join(inside, " && "), width,
                                 literal(pad.value, input.dtype)));
  statements.push_back(formatted("return widen_lanes({});", writer.load(input, coordinates, width)));
  return statements;
}

}  // namespace

int map_lanes(const Epilogue& epilogue, const Size& unit) {
  return widest_lanes({epilogue.result.flattened()}, unit);
}

Variants lower_map(const Family& family, std::string name, Footprint inputs, const Epilogue& epilogue,
                   int lanes, std::function<Names(Writer&)> value) {
  const Size elements = product(epilogue.result.layout.shape());
  return untuned(family, std::move(name), inputs.count(epilogue.live).finish(epilogue),
                 {ceil_div(elements, kThreads * lanes), kThreads},
                 [=, value = std::move(value)](Writer& writer) {
                   const Names statements = value(writer);
                   writer.lanes(lanes);
                   writer.live_function(elements);
                   writer.function("auto value(Index i)", statements);
                   render_epilogue(writer, epilogue.regrouped({axis_range(0, epilogue.result.layout.rank())}),
                                   {"i"}, lanes);
                 });
}

Variants lower_pointwise(const Epilogue& given) {
  const Epilogue epilogue = in_order_of_result(given);
  const std::string name = epilogue.expr.instructions.size() == 1 ? "copy" : "pointwise";
  if (Variants turned = lower_transpose(name, epilogue); !turned.empty()) return turned;
  const Size elements = product(epilogue.result.layout.shape());
  return lower_elements(name, {.unit = elements}, epilogue, map_lanes(epilogue, elements));
}

Variants lower_copy(const View& from, const View& to) {
  ir::Expr identity;
  identity.operand(0, from.dtype);
  return lower_pointwise({identity, std::nullopt, {from}, to});
}

Variants lower_op(const ir::op::Pad& op, const NodeContext& context) {
  const View& input = context.inputs[0];
  const Epilogue& epilogue = context.epilogue;
  const Shape& shape = context.node->shape;
  // Where the last axis is padded, each lane decides for itself.
  const bool by_lane = shape.back() != input.layout.size(input.layout.rank() - 1);
  const auto value = [=](Writer& writer, int lanes) {
    Names statements =
        as_lambda("padded", "Index lane", render_padded(writer, op, input, shape, by_lane ? 1 : lanes));
    statements.push_back(
        by_lane
            ? formatted("return each_lane<{}>([&](Index lane) {{ return padded(lane).lane[0]; }});", lanes)
            : "return padded(0);");
    return statements;
  };
  return lower_elements("pad", {Footprint().read(input), shape.back(), value}, epilogue,
                        map_lanes(epilogue, shape.back()),
                        [=](Writer& writer) { follow_memory(writer, epilogue); });
}

Variants lower_op(const ir::op::Check& op, const NodeContext& context) {
  const View input = context.inputs[0].flattened();
  const int code = context.fault(op.message);
  return lower_map(kMap, "check", Footprint{.integers = 2}.read(input), context.epilogue, 1,
                   [=](Writer& writer) {
                     const std::string error_word = writer.error_word(), fault = writer.integer(code);
                     return Names{formatted("const auto holds = {};", writer.load(input, {"i"}, 1)),
                                  formatted("if (!holds.lane[0]) report_fault({}, {});", error_word, fault),
                                  "return holds;"};
                   });
}

}  // namespace ingot::codegen
