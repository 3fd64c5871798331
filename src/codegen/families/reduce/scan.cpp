// Running reductions: kernels/reduce/scan.cuh.
#include <algorithm>

#include "codegen/families/reduce/reduce.h"
#include "codegen/render/epilogue.h"

namespace ingot::codegen {
namespace {

constexpr int kScanThreads = 256, kAcrossThreads = 64;

struct Scan {
  ir::Reduction kind;
  View input;
  Epilogue epilogue;  // [length, rows] if `across`
  bool across;
  int lanes;
  std::optional<Chunks> chunks;
  std::optional<View> totals;

  int held() const { return across ? 8 : std::max(4 / lanes, 1); }  // vectors that a thread loads at a time
};

Variant scan_variant(const Scan& scan, int team, const Condition& when) {
  const int threads = scan.across ? kAcrossThreads : std::max(team, 128);
  const Size blocks =
      ceil_div(scan.input.layout.size(0), scan.across ? threads * scan.lanes : threads / team) *
      (scan.chunks ? scan.chunks->count : 1);
  Footprint footprint = Footprint().read(scan.input).finish(scan.epilogue);
  if (scan.totals) footprint.read(*scan.totals);
  const Family family{"reduce/scan.cuh", scan.across ? "scan_across" : "scan", false, Grouping::Light, 64};
  const auto members = [=](Writer& writer) {
    render_reducer(writer, scan.kind, scan.input.dtype);
    render_chunks(writer, scan.chunks);
    writer.constant("team", team);
    writer.constant("held", scan.held());
    render_rows(writer, scan.input, scan.lanes, scan.across ? 0 : 1);
    if (scan.totals)
      writer.load_function("totals", *scan.totals, {"row", "chunk"}, scan.across ? scan.lanes : 1, 0);
    render_epilogue(writer, scan.epilogue, {"i", "j"}, scan.lanes);
  };
  return {untuned(family, "scan", footprint, {blocks, threads, team > 32 ? team / 32 * 8 : 0}, members)[0]
              .problem,
          when};
}

}  // namespace

Variants lower_scan(const NodeContext& context, ir::Reduction kind, const View& input,
                    const Epilogue& epilogue) {
  constexpr int64_t kNarrowest = 16;  // fewer rows side by side would leave a warp mostly idle
  // A thread adds up the totals before its chunk alone, or a block does together.
  constexpr int64_t kMostChunksAcross = 128, kMostChunks = 1024, kLongWalk = 4;
  const Size rows = input.layout.size(0), length = input.layout.size(1);
  const int64_t fill = threads_to_fill(context.machine);
  Scan scan{kind, input, epilogue,
            lies_across(input) && input.layout.axes[0].back().size.max() >= kNarrowest};
  if (scan.across) scan.epilogue = epilogue.regrouped({{1}, {0}});
  scan.lanes = widest_lanes({scan.epilogue.result}, scan.across ? rows : length);

  // A few long rows get a block each.
  const int64_t run = int64_t{scan.held()} * (scan.across ? 1 : scan.lanes);
  const bool is_long = !scan.across && length.max() > 128 * run && rows.max() * 32 < fill;
  const int team = scan.across ? 1 : is_long ? power_of_two(length.max() / run / 2, 1024) : 32;
  const Condition is_slow = at_least(length, kLongWalk * team * run + 1) &
                            at_most(rows * team, fill * (scan.across ? scan.lanes : 1) / 4);
  const Chunks chunks =
      scan.across ? chunks_of(input, is_slow, int64_t{kAcrossThreads} * scan.lanes, fill / kAcrossThreads,
                              2 * run, kMostChunksAcross)
                  : chunks_of(input, is_slow, 1, 2 * fill / kScanThreads, kScanThreads * 8, kMostChunks);
  if (chunks.pays.never() || epilogue.result.is_weight) return {scan_variant(scan, team, {})};
  const Variant whole = scan_variant(scan, team, !chunks.pays);
  scan.chunks = chunks, scan.totals = emit_totals(context, kind, input, chunks);
  return {whole, scan_variant(scan, scan.across ? 1 : kScanThreads, chunks.pays)};
}

Variants lower_op(const ir::op::Scan& op, const NodeContext& context) {
  const auto groups = rows_and_length(context.node->rank(), {op.axis});
  return lower_scan(context, op.kind, context.inputs[0].regrouped(groups),
                    context.epilogue.regrouped(groups));
}

}  // namespace ingot::codegen
