#include "codegen/families/reduce/reduce.h"

#include <algorithm>

#include "codegen/render/epilogue.h"
#include "ir/rules.h"

namespace ingot::codegen {
namespace {

constexpr Family kReduce{"reduce/reduce.cuh", "reduce", false, Grouping::Light, 48};
constexpr int kReduceThreads = 256;

bool finds_position(ir::Reduction kind) {
  return kind == ir::Reduction::ArgMin || kind == ir::Reduction::ArgMax;
}

struct RowReduction {
  ir::Reduction kind;
  std::vector<View> inputs;  // no row is longer than those of the first
  DType dtype;               // of the values
  int lanes;
  bool across;                              // a vector has one element of each of several rows
  std::function<void(Writer&)> render_row;  // `length(row)` and `input(row, at)`
  std::optional<Chunks> chunks;

  Size rows() const { return inputs[0].layout.size(0); }
  Size length() const { return inputs[0].layout.size(1); }
  int rows_in_vector() const { return across ? lanes : 1; }
  int span_of_vector() const { return across ? 1 : lanes; }
};

// `result` is a vector along the rows too, if the input is.
RowReduction reduction_of(ir::Reduction kind, const View& input, const std::vector<View>& result) {
  const Size rows = input.layout.size(0), length = input.layout.size(1);
  const bool across = lies_across(input);
  const int lanes = across ? std::min(widest_lanes({transposed(input)}, rows), widest_lanes(result, rows))
                           : widest_lanes({input}, length);
  return {kind, {input}, input.dtype, lanes, across, [=](Writer& writer) {
            writer.function("Index length(Index)", {formatted("return {};", writer.size(length))});
            writer.load_function("input", input, {"row", "at"}, lanes, across ? 0 : 1);
          }};
}

// The threads that share a whole row: enough to fill the GPU, and along a row at least a warp's worth.
int team_for(const Machine& machine, const RowReduction& reduction, int64_t rows) {
  const int64_t wanted =
      std::max<int64_t>(threads_to_fill(machine) * reduction.rows_in_vector() / std::max<int64_t>(rows, 1),
                        reduction.across ? 1 : 32);
  return power_of_two(std::min(wanted, reduction.length().max() / reduction.span_of_vector() / 2),
                      reduction.across ? 64 : 1024);
}

// Those that share a chunk. Up to a warp's worth of teams lie side by side.
int chunk_team_for(const RowReduction& reduction) {
  return kReduceThreads / (reduction.across ? power_of_two(reduction.rows().max() / reduction.lanes, 32) : 1);
}

// With chunks, the epilogue's views are [chunks, rows].
Variants lower_rows(const RowReduction& reduction, int team, const Epilogue& epilogue) {
  const ir::Reduction kind = reduction.kind;
  const Size rows = epilogue.result.layout.shape().back();
  const int threads = std::max(team, kReduceThreads), rows_each = reduction.rows_in_vector();
  // Work on weights is done once, so it can afford sums that cancellation does not spoil.
  const DType summed = epilogue.result.is_weight && is_float(reduction.dtype) && kind <= ir::Reduction::Mean
                           ? DType::F64
                           : reduction.dtype;
  const Size blocks =
      ceil_div(rows, threads / team * rows_each) * (reduction.chunks ? reduction.chunks->count : 1);
  return untuned(
      kReduce, to_string(kind) + (reduction.chunks ? "_of_chunks" : ""),
      Footprint().read(reduction.inputs).finish(epilogue),
      {blocks, threads, threads * rows_each * (finds_position(kind) ? 16 : sum_bytes(summed))},
      [=](Writer& writer) {
        render_reducer(writer, kind, summed);
        render_chunks(writer, reduction.chunks);
        writer.constant("team", team);
        writer.flag("across", reduction.across);
        writer.lanes(reduction.lanes);
        writer.size_function("rows", rows);
        reduction.render_row(writer);
        render_epilogue(writer, epilogue, reduction.chunks ? Names{"chunk", "row"} : Names{"row"}, rows_each);
      });
}

// Reduces the chunks' results. Those of an argmax are positions, at which it reads the input again.
RowReduction merge_of(ir::Reduction kind, const View& input, const View& totals, const View& result) {
  RowReduction merge = reduction_of(kind, totals, {result});
  if (!finds_position(kind)) {
    merge.render_row = [render = merge.render_row, length = input.layout.size(1)](Writer& writer) {
      render(writer);
      writer.size_function("whole_length", length);
    };
    return merge;
  }
  return {kind, {totals, input}, input.dtype, 1, merge.across, [=](Writer& writer) {
            writer.function("Index length(Index)",
                            {formatted("return {};", writer.size(totals.layout.size(1)))});
            writer.function("Index position(Index row, Index at)",
                            {formatted("return Index({}.lane[0]);", writer.load(totals, {"row", "at"}, 1))});
            writer.load_function("element", input, {"row", "at"}, 1);
            writer.function("auto input(Index row, Index at)", {"return element(row, position(row, at));"});
          }};
}

}  // namespace

void render_reducer(Writer& writer, ir::Reduction kind, DType dtype) {
  static constexpr std::array kNames{"Sum", "Mean", "Product", "Min", "Max", "ArgMin", "ArgMax"};
  writer.alias("Reducer", formatted("{}<{}>", kNames.at(static_cast<size_t>(kind)), sum_type(dtype)));
}

void render_rows(Writer& writer, const View& input, int lanes, int axis) {
  writer.lanes(lanes);
  writer.size_function("rows", input.layout.size(0));
  writer.size_function("length", input.layout.size(1));
  writer.load_function("input", input, {"row", "at"}, lanes, axis);
}

void render_chunks(Writer& writer, const std::optional<Chunks>& chunks) {
  writer.flag("split", chunks.has_value());
  if (!chunks) return;
  writer.size_function("chunks", chunks->count);
  writer.size_function("span", chunks->span);
}

Chunks chunks_of(const View& input, Condition pays, int64_t rows_each, int64_t most_blocks,
                 int64_t least_span, int64_t most_chunks) {
  const Size groups = max(ceil_div(input.layout.size(0), rows_each), 1), length = input.layout.size(1);
  const Size wanted = max(min(floor_div(most_blocks, groups), most_chunks), 1);
  const Size span = max(ceil_div(length, wanted * least_span), 1) * least_span;
  const Size count = max(min(ceil_div(length, span), most_chunks), 1);
  return {pays & at_most(2 * groups, most_blocks) & at_least(length, least_span + 1) & has_elements(input),
          count, span, std::min(most_blocks * rows_each, input.layout.size(0).max() * count.max())};
}

View emit_totals(const NodeContext& context, ir::Reduction kind, const View& input, const Chunks& chunks) {
  RowReduction reduction = reduction_of(kind == ir::Reduction::Mean ? ir::Reduction::Sum : kind, input, {});
  reduction.chunks = chunks;
  const DType dtype =
      finds_position(kind) || !is_float(input.dtype) ? DType::I64 : ir::computed_as(input.dtype);
  View totals = context.allocate(dtype, dense({chunks.most_totals}))
                    .with(dense({reduction.rows(), chunks.count},
                                reduction.across ? std::vector{1, 0} : std::vector{0, 1}));
  Variants variants =
      lower_rows(reduction, chunk_team_for(reduction), {.value = dtype, .result = transposed(totals)});
  variants[0].when = chunks.pays;
  context.emit(std::move(variants), totals);
  return totals;
}

Variants lower_reduce(const Machine& machine, ir::Reduction kind, const View& input,
                      const Epilogue& epilogue) {
  const RowReduction reduction = reduction_of(kind, input, {epilogue.result});
  return only<RowReduce>(
      lower_rows(reduction, team_for(machine, reduction, reduction.rows().max()), epilogue), kind, input,
      epilogue);
}

Variants lower_op(const ir::op::Reduce& op, const NodeContext& context) {
  constexpr int kLongWalk = 16, kShortWalk = 4;  // loads of one thread
  const Machine& machine = context.machine;
  const View input = context.inputs[0].regrouped(rows_and_length(context.node->rank(), op.axes));
  const Epilogue epilogue = context.epilogue.regrouped({axis_range(0, context.node->rank())});
  Variants variants = lower_reduce(machine, op.kind, input, epilogue);

  const RowReduction whole = reduction_of(op.kind, input, {});
  const int team = team_for(machine, whole, whole.rows().max()), chunk_team = chunk_team_for(whole);
  const Condition is_slow =
      at_least(whole.length(), kLongWalk * team * whole.span_of_vector()) &
      at_most(whole.rows() * team, threads_to_fill(machine) * whole.rows_in_vector() / 2);
  const int64_t most_blocks = 2 * threads_to_fill(machine) / kReduceThreads;
  const Chunks chunks =
      chunks_of(input, is_slow, kReduceThreads / chunk_team * whole.rows_in_vector(), most_blocks,
                int64_t{kShortWalk} * chunk_team * whole.span_of_vector(), most_blocks);
  if (chunks.pays.never() || epilogue.result.is_weight) return variants;
  const View totals = emit_totals(context, op.kind, input, chunks);
  const RowReduction merge = merge_of(op.kind, input, totals, epilogue.result);
  const Variants merging = lower_rows(merge, team_for(machine, merge, whole.rows().min()), epilogue);
  variants[0].when = !chunks.pays;
  variants.push_back({std::make_shared<RowReduce>(merging, op.kind, input, epilogue, totals), chunks.pays});
  return variants;
}

// A row is one column of one sequence.
Variants lower_op(const ir::op::ReduceSequences& op, const NodeContext& context) {
  const View input = context.inputs[0].regrouped({axis_range(1, context.node->rank()), {0}}),
             offsets = context.inputs[1];
  const Epilogue epilogue = context.epilogue.regrouped({axis_range(0, context.node->rank())});
  const Size width = input.layout.size(0);
  const int lanes = widest_lanes({transposed(input), epilogue.result}, width);
  const RowReduction reduction{
      op.kind, {input, offsets}, input.dtype, lanes, true, [=](Writer& writer) {
        const std::string columns = writer.size(width);
        writer.function("Index offset(Index i)",
                        {formatted("return {}.lane[0];", writer.load(offsets, {"i"}, 1))});
        writer.function("Index length(Index row)",
                        {formatted("return offset(row / {0} + 1) - offset(row / {0});", columns)});
        writer.load_function("token", input, {"column", "at"}, lanes, 0);
        writer.function("auto input(Index row, Index at)",
                        {formatted("return token(row % {0}, offset(row / {0}) + at);", columns)});
      }};
  return lower_rows(reduction, team_for(context.machine, reduction, epilogue.result.layout.size(0).max()),
                    epilogue);
}

}  // namespace ingot::codegen
