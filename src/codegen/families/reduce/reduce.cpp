#include "codegen/families/reduce/reduce.h"

#include <algorithm>

#include "codegen/render/epilogue.h"

namespace ingot::codegen {
namespace {

constexpr Family kReduce{"reduce/reduce.cuh", "reduce", false, Grouping::Light, 48},
    kScan{"reduce/reduce.cuh", "scan", false, Grouping::Light, 48};

int64_t threads_to_fill(const Machine& machine) { return int64_t{machine.multiprocessors()} * 1024; }

void render_reducer(Writer& writer, ir::Reduction kind, DType dtype) {
  static constexpr std::array kNames{"Sum", "Mean", "Product", "Min", "Max", "ArgMin", "ArgMax"};
  writer.alias("Reducer", formatted("{}<{}>", kNames.at(static_cast<size_t>(kind)), sum_type(dtype)));
}

struct RowReduction {
  ir::Reduction kind;
  std::vector<View> inputs;  // no row is longer than those of the first
  int lanes;
  bool across;                              // a vector has one element of each of several rows
  std::function<void(Writer&)> render_row;  // `length(row)` and `input(row, at)`
};

Variants lower_rows(const Machine& machine, const RowReduction& reduction, const Epilogue& epilogue) {
  const auto& [kind, inputs, lanes, across, render_row] = reduction;
  const Size rows = epilogue.result.layout.size(0), length = inputs[0].layout.size(1);
  const int rows_each = across ? lanes : 1;
  // Enough threads to fill the GPU, and along a row at least a warp's worth of neighbours.
  const int64_t wanted = std::max<int64_t>(
      threads_to_fill(machine) * rows_each / std::max<int64_t>(rows.max(), 1), across ? 1 : 32);
  const int team = power_of_two(std::min(wanted, length.max() * rows_each / lanes / 2), across ? 64 : 1024);
  const int threads = std::max(team, 256);
  // Work on weights is done once, so it can afford sums that cancellation does not spoil.
  const DType summed = epilogue.result.is_weight && is_float(inputs[0].dtype) && kind <= ir::Reduction::Mean
                           ? DType::F64
                           : inputs[0].dtype;
  const int state_bytes = kind >= ir::Reduction::ArgMin ? 16 : sum_bytes(summed);
  return untuned(kReduce, to_string(kind), Footprint().read(inputs).finish(epilogue),
                 {ceil_div(rows, threads / team * rows_each), threads, threads * rows_each * state_bytes},
                 [=](Writer& writer) {
                   render_reducer(writer, reduction.kind, summed);
                   writer.constant("team", team);
                   writer.flag("across", reduction.across);
                   writer.lanes(reduction.lanes);
                   writer.size_function("rows", rows);
                   reduction.render_row(writer);
                   render_epilogue(writer, epilogue, {"row"}, rows_each);
                 });
}

}  // namespace

void render_rows(Writer& writer, const View& input, int lanes) {
  writer.lanes(lanes);
  writer.size_function("rows", input.layout.size(0));
  writer.size_function("length", input.layout.size(1));
  writer.load_function("input", input, {"row", "at"}, lanes);
}

Variants lower_reduce(const Machine& machine, ir::Reduction kind, const View& input,
                      const Epilogue& epilogue) {
  const Size rows = input.layout.size(0), length = input.layout.size(1);
  const bool across = !input.layout.axes[0].empty() && input.layout.axes[0].back().stride == 1;
  const int lanes = across ? widest_lanes({input.regrouped({{1}, {0}}), epilogue.result}, rows)
                           : widest_lanes({input}, length);
  const auto render_row = [=](Writer& writer) {
    writer.function("Index length(Index)", {formatted("return {};", writer.size(length))});
    writer.load_function("input", input, {"row", "at"}, lanes, across ? 0 : 1);
  };
  return lower_rows(machine, {kind, {input}, lanes, across, render_row}, epilogue);
}

Variants lower_op(const ir::op::Reduce& op, const NodeContext& context) {
  const int rank = context.node->rank();
  return lower_reduce(context.machine, op.kind, context.inputs[0].regrouped(rows_and_length(rank, op.axes)),
                      context.epilogue.regrouped({axis_range(0, rank)}));
}

// A row is one column of one sequence.
Variants lower_op(const ir::op::ReduceSequences& op, const NodeContext& context) {
  const View input = context.inputs[0].regrouped({axis_range(1, context.node->rank()), {0}}),
             offsets = context.inputs[1];
  const Epilogue epilogue = context.epilogue.regrouped({axis_range(0, context.node->rank())});
  const Size width = input.layout.size(0);
  const int lanes = widest_lanes({input.regrouped({{1}, {0}}), epilogue.result}, width);
  const auto render_row = [=](Writer& writer) {
    const std::string columns = writer.size(width);
    writer.function("Index offset(Index i)",
                    {formatted("return {}.lane[0];", writer.load(offsets, {"i"}, 1))});
    writer.function("Index length(Index row)",
                    {formatted("return offset(row / {0} + 1) - offset(row / {0});", columns)});
    writer.load_function("token", input, {"column", "at"}, lanes, 0);
    writer.function("auto input(Index row, Index at)",
                    {formatted("return token(row % {0}, offset(row / {0}) + at);", columns)});
  };
  return lower_rows(context.machine, {op.kind, {input, offsets}, lanes, true, render_row}, epilogue);
}

Variants lower_op(const ir::op::Scan& op, const NodeContext& context) {
  const auto groups = rows_and_length(context.node->rank(), {op.axis});
  const View input = context.inputs[0].regrouped(groups);
  const Epilogue epilogue = context.epilogue.regrouped(groups);
  // A few long rows get a block each, whose threads take several elements in a turn.
  const Size rows = input.layout.size(0), length = input.layout.size(1);
  const bool is_long = length.max() > 1024 && rows.max() * 32 < threads_to_fill(context.machine) / 4;
  const int team = is_long ? power_of_two(length.max() / 8, 1024) : 32, threads = std::max(team, 128);
  return untuned(kScan, "scan", Footprint().read(input).finish(epilogue),
                 {ceil_div(rows, threads / team), threads, is_long ? team / 32 * 8 : 0}, [=](Writer& writer) {
                   render_reducer(writer, op.kind, input.dtype);
                   writer.constant("team", team);
                   writer.constant("held", is_long ? 4 : 1);
                   render_rows(writer, input, 1);
                   render_epilogue(writer, epilogue, {"row", "at"}, 1);
                 });
}

}  // namespace ingot::codegen
