// Sorting and top-k: kernels/sort.cuh.
#include <utility>

#include "codegen/epilogue.h"

namespace ingot::codegen {

Variants lower_sort(const Site& site) {
  constexpr int kLargestTile = 2048, kWays = 16, kThreads = 256;
  const auto& sort = *site.node->as<ir::op::Sort>();
  const auto groups = rows_and_length(site.node->rank(), {sort.axis});
  const View input = site.inputs[0].regrouped(groups);
  const Size rows = input.layout.size(0), length = input.layout.size(1);

  // One launch. It sorts tiles of `run`, or merges the runs of that length in `sorted`.
  const auto render = [&](int64_t run, const std::optional<View>& sorted, const Finish& finish) {
    Writer writer;
    writer.configure(formatted("using Number = {};", computed_type(input.dtype)));
    writer.flag("descending", sort.descending);
    writer.constant("run", run);
    writer.size_function("rows", rows);
    writer.size_function("length", length);
    writer.size_function("count", sort.count);
    writer.load_function("input", input, {"row", "at"}, 1);
    render_finish(writer, finish, {"row", "at"}, 1);
    const Size runs = rows * ceil_div(length, run);
    if (sorted) {
      writer.constant("ways", kWays);
      writer.load_function("sorted", *sorted, {"row", "at"}, 1);
      return only(writer.finish({"merge_runs", "sort.cuh", "merge_runs",
                                 ceil_div(runs * min(sort.count, run), kThreads), kThreads}));
    }
    const int entries = std::max(static_cast<int>(run), 2 * kThreads);
    return only(writer.finish({"sort", "sort.cuh", "sort_tiles", ceil_div(runs, entries / run), entries / 2,
                               entries * (size_of(input.dtype) > 4 ? 16 : 8)}));
  };

  int64_t run = power_of_two(length.max(), kLargestTile), merged = run;
  std::optional<View> sorted;
  while (merged < length.max()) {
    const View runs = site.allocate(DType::I32, dense({rows, length}));
    Variants variants = render(run, sorted, {{}, DType::I32, {}, runs});
    variants[0].when = at_least(sort.count, 1);
    site.emit(std::move(variants), runs);
    sorted = runs;
    run = std::exchange(merged, merged * kWays);
  }
  return render(run, sorted, site.finish.regrouped(groups));
}

}  // namespace ingot::codegen
