// Kernels that work along some axes, with the tensor seen as [rows, length]: reductions, scans and norms.
#include <algorithm>

#include "codegen/epilogue.h"

namespace ingot::codegen {
namespace {

constexpr int64_t kResidentThreads = int64_t{kMultiprocessors} * 1024;

void render_reducer(Writer& writer, ir::Reduction kind, DType dtype) {
  static const Names kNames{"Sum", "Mean", "Product", "Min", "Max", "ArgMin", "ArgMax"};
  writer.configure(
      formatted("using Reducer = {}<{}>;", kNames.at(static_cast<size_t>(kind)), sum_type(dtype)));
}

void render_input(Writer& writer, const View& input, int lanes) {
  writer.member(formatted("static constexpr int lanes = {};", lanes));
  writer.size_function("rows", input.layout.size(0));
  writer.size_function("length", input.layout.size(1));
  writer.load_function("input", input, {"row", "at"}, lanes);
}

// `render` adds `length(row)` and `input(row, at)`. No row is longer than those of `input`.
Variants lower_row_reduction(ir::Reduction kind, const View& input, const Finish& finish, int lanes,
                             bool across, const std::function<void(Writer&)>& render) {
  const Size rows = finish.result.layout.size(0), length = input.layout.size(1);
  const int rows_each = across ? lanes : 1;
  // Enough threads to fill the GPU, and along a row at least a warp's worth of neighbours.
  const int64_t wanted =
      std::max<int64_t>(kResidentThreads * rows_each / std::max<int64_t>(rows.max(), 1), across ? 1 : 32);
  const int team = power_of_two(std::min(wanted, length.max() * rows_each / lanes / 2), across ? 64 : 1024);
  const int threads = std::max(team, 256);
  Writer writer;
  // Work on weights is done once, so it can afford sums that cancellation does not spoil.
  const DType summed = finish.result.is_weight && is_float(input.dtype) && kind <= ir::Reduction::Mean
                           ? DType::F64
                           : input.dtype;
  render_reducer(writer, kind, summed);
  writer.constant("team", team);
  writer.flag("across", across);
  writer.member(formatted("static constexpr int lanes = {};", lanes));
  writer.size_function("rows", rows);
  render(writer);
  render_finish(writer, finish, {"row"}, rows_each);
  const int state_bytes = kind >= ir::Reduction::ArgMin ? 16 : sum_bytes(summed);
  return only(
      writer.finish({to_string(kind), "reduce.cuh", "reduce", ceil_div(rows, threads / team * rows_each),
                     threads, threads * rows_each * state_bytes}));
}

}  // namespace

Variants lower_reduce(const Site& site) {
  const auto& reduce = *site.node->as<ir::op::Reduce>();
  const View input = site.inputs[0].regrouped(rows_and_length(site.node->rank(), reduce.axes));
  const Finish finish = site.finish.regrouped({axis_range(0, site.node->rank())});
  const Size rows = input.layout.size(0), length = input.layout.size(1);
  const bool across = !input.layout.axes[0].empty() && input.layout.axes[0].back().stride == 1;
  const int lanes = across ? widest_lanes({input.regrouped({{1}, {0}}), finish.result}, rows)
                           : widest_lanes({input}, length);
  return lower_row_reduction(reduce.kind, input, finish, lanes, across, [&](Writer& writer) {
    writer.function("Index length(Index)", {formatted("return {};", writer.size(length))});
    writer.load_function("input", input, {"row", "at"}, lanes, across ? 0 : 1);
  });
}

// A row is one column of one sequence.
Variants lower_reduce_sequences(const Site& site) {
  const View input = site.inputs[0].regrouped({axis_range(1, site.node->rank()), {0}});
  const Finish finish = site.finish.regrouped({axis_range(0, site.node->rank())});
  const Size width = input.layout.size(0);
  const int lanes = widest_lanes({input.regrouped({{1}, {0}}), finish.result}, width);
  return lower_row_reduction(
      site.node->as<ir::op::ReduceSequences>()->kind, input, finish, lanes, true, [&](Writer& writer) {
        const std::string columns = writer.size(width);
        writer.function("Index offset(Index i)",
                        {formatted("return {}.lane[0];", writer.load(site.inputs[1], {"i"}, 1))});
        writer.function("Index length(Index row)",
                        {formatted("return offset(row / {0} + 1) - offset(row / {0});", columns)});
        writer.load_function("token", input, {"column", "at"}, lanes, 0);
        writer.function("auto input(Index row, Index at)",
                        {formatted("return token(row % {0}, offset(row / {0}) + at);", columns)});
      });
}

Variants lower_scan(const Site& site) {
  const auto& scan = *site.node->as<ir::op::Scan>();
  const auto groups = rows_and_length(site.node->rank(), {scan.axis});
  const View input = site.inputs[0].regrouped(groups);
  Writer writer;
  render_reducer(writer, scan.kind, input.dtype);
  // A few long rows get a block each, whose threads take several elements in a turn.
  const Size rows = input.layout.size(0), length = input.layout.size(1);
  const bool is_long = length.max() > 1024 && rows.max() * 32 < kResidentThreads / 4;
  const int team = is_long ? power_of_two(length.max() / 8, 1024) : 32, threads = std::max(team, 128);
  writer.constant("team", team);
  writer.constant("held", is_long ? 4 : 1);
  render_input(writer, input, 1);
  render_finish(writer, site.finish.regrouped(groups), {"row", "at"}, 1);
  return only(writer.finish(
      {"scan", "reduce.cuh", "scan", ceil_div(rows, threads / team), threads, is_long ? team / 32 * 8 : 0}));
}

Variants lower_normalize(const Site& site) {
  if (Variants grouped = lower_group_norm(site); !grouped.empty()) return grouped;
  static const Names kKinds{"Standard", "Rms", "Softmax", "LogSoftmax"},
      kNames{"norm", "rms_norm", "softmax", "log_softmax"};
  const auto& norm = *site.node->as<ir::op::Normalize>();
  const auto groups = rows_and_length(site.node->rank(), norm.axes);
  const View input = site.inputs[0].regrouped(groups);
  const Finish finish = site.finish.regrouped(groups);
  const Size rows = input.layout.size(0), length = input.layout.size(1);
  const int lanes = widest_lanes({finish.result}, length);
  const int64_t vectors = std::max<int64_t>(length.max() / lanes, 1);

  // With few rows latency counts, so a row is spread over more threads and blocks.
  constexpr int64_t kFewRows = 1024;
  Variants variants = split_range(rows, {.wanted = {kFewRows}}, {rows});
  for (Variant& variant : variants) {
    const bool few = rows.evaluate(variant.sample) <= kFewRows;
    const int most_held = few && vectors > 96 ? 2 : 4;
    const int team = power_of_two(ceil_div(vectors, most_held).constant(), 512);
    const int64_t held = ceil_div(vectors, team).constant();
    const int threads = std::max(team, few ? 32 : 128);
    Writer writer;
    const std::string number = computed_type(input.dtype);
    writer.configure(formatted("using Number = {};", number));
    writer.configure(
        formatted("static constexpr Norm kind = Norm::{};", kKinds.at(static_cast<size_t>(norm.kind))));
    writer.configure(
        formatted("static constexpr {} epsilon = {};", number, literal(norm.epsilon, input.dtype)));
    writer.constant("team", team);
    writer.constant("held", held <= 4 ? held : 0);
    writer.flag("quick", is_half(finish.result.dtype) && input.dtype != DType::F64);
    writer.direction_function(few ? 0 : rows * length);
    render_input(writer, input, lanes);
    writer.live_function(finish.live, rows);
    render_finish(writer, finish, {"row", "at"}, lanes);
    variant.candidates =
        only(writer.finish({kNames.at(static_cast<size_t>(norm.kind)), "normalize.cuh", "normalize",
                            ceil_div(rows, threads / team), threads, team > 32 ? threads / 32 * 8 : 0}))[0]
            .candidates;
  }
  return variants;
}

}  // namespace ingot::codegen
