// Sorting and top-k: kernels/sort/sort.cuh.
#include <utility>

#include "codegen/families/families.h"
#include "codegen/render/epilogue.h"

namespace ingot::codegen {

Variants lower_op(const ir::op::Sort& op, const NodeContext& context) {
  constexpr int kLargestTile = 2048, kWays = 16, kThreads = 256;
  const auto groups = rows_and_length(context.node->rank(), {op.axis});
  const View input = context.inputs[0].regrouped(groups);
  const Size rows = input.layout.size(0), length = input.layout.size(1);

  // One launch. It sorts tiles of `run`, or merges the runs of that length in `sorted`.
  const auto step = [&](int64_t run, const std::optional<View>& sorted, const Epilogue& epilogue) {
    const auto members = [=](Writer& writer) {
      writer.alias("Number", computed_type(input.dtype));
      writer.flag("descending", op.descending);
      writer.constant("run", run);
      writer.size_function("rows", rows);
      writer.size_function("length", length);
      writer.size_function("count", op.count);
      writer.load_function("input", input, {"row", "at"}, 1);
      render_epilogue(writer, epilogue, {"row", "at"}, 1);
      if (!sorted) return;
      writer.constant("ways", kWays);
      writer.load_function("sorted", *sorted, {"row", "at"}, 1);
    };
    Footprint footprint = Footprint().read(input).finish(epilogue);
    const Size runs = rows * ceil_div(length, run);
    if (sorted) {
      return untuned({"sort/sort.cuh", "merge_runs"}, "merge_runs", footprint.read(*sorted),
                     {ceil_div(runs * min(op.count, run), kThreads), kThreads}, members);
    }
    const int entries = std::max(static_cast<int>(run), 2 * kThreads);
    return untuned(
        {"sort/sort.cuh", "sort_tiles"}, "sort", footprint,
        {ceil_div(runs, entries / run), entries / 2, entries * (size_of(input.dtype) > 4 ? 16 : 8)}, members);
  };

  int64_t run = power_of_two(length.max(), kLargestTile), merged = run;
  std::optional<View> sorted;
  while (merged < length.max()) {
    const View runs = context.allocate(DType::I32, dense({rows, length}));
    Variants variants = step(run, sorted, {{}, DType::I32, {}, runs});
    variants[0].when = at_least(op.count, 1);
    context.emit(std::move(variants), runs);
    sorted = runs;
    run = std::exchange(merged, merged * kWays);
  }
  return step(run, sorted, context.epilogue.regrouped(groups));
}

}  // namespace ingot::codegen
