// Split-k for the kernels that have no clusters. Where few tiles with a long k would leave the GPU idle,
// several blocks each sum a part of k and store it. A second step adds the parts in their order, and applies
// the epilogue. It runs after grouping, which fills the GPU without a second launch.
#include <algorithm>

#include "codegen/families/map/map.h"
#include "codegen/families/matmul/tiled.h"
#include "codegen/fuse/fuse.h"

namespace ingot::codegen {
namespace {

// As [batch, part, m, n].
Layout layout_of_sums(const Product& product, int64_t parts) {
  return dense({product.batches(), parts, product.m(), product.n()});
}

Variant first_half(Variant range, const Product& product, const View& sums) {
  std::make_shared<TiledMatmul>(product, sums)->add_candidates(range);
  return range;
}

Variant second_half(const Variant& range, const Product& product, const View& sums) {
  // Few results are shared among more threads.
  const int lanes = std::min(map_lanes(product.epilogue, product.n()), 4);
  const View by_part = sums.regrouped({{1}, {0, 2, 3}});
  const auto value = [=](Writer& writer) {
    return Names{
        formatted("const auto part = [&](Index p) {{ return {}; }};",
                  writer.load(by_part, {"p", "i"}, lanes)),
        "auto total = part(0);", "INGOT_UNROLL",
        formatted("for (Index p = 1; p < {}; ++p) add_scaled(total, part(p), 1.0F);", by_part.layout.size(0)),
        "return total;"};
  };
  return {.problem =
              lower_map(kMap, "add_parts", Footprint().read(sums), product.epilogue, lanes, value)[0].problem,
          .when = range.when,
          .sample = range.sample,
          .candidates = {{}}};
}

// By the estimates, or 1. No timing checks this choice, so a split must gain clearly.
int64_t best_parts(const Variant& range, const Product& product) {
  constexpr double kLeastSpeedup = 1.15, kGainOfMoreParts = 1.03;
  constexpr double kSecondLaunch = 4000, kSumBytesPerClock = 1000, kMemoryBytesPerClock = 1780;
  const Machine& machine = product.machine;
  const int64_t n = product.n().constant(),
                row_bytes = bytes_for(product.a.dtype, product.taps() * product.depth()).constant();
  const auto part_bytes = static_cast<double>(product.rows().evaluate(range.sample) * n * 4);
  // No number of blocks reads the weights any faster.
  const double least = machine.seconds_of(static_cast<double>(n * row_bytes) / kMemoryBytesPerClock);
  double to_beat = std::max(range.candidates[0].estimate, least) / kLeastSpeedup;
  int64_t best = 1;
  for (const int64_t parts : {2, 3, 4, 6, 8, 12, 16, 24, 32}) {
    const double second =
        machine.seconds_of(kSecondLaunch + static_cast<double>(parts) * part_bytes / kSumBytesPerClock);
    if (parts * kSplitBytes > row_bytes || least + second > to_beat) break;
    const Variant first = first_half(range, product, {.layout = layout_of_sums(product, parts)});
    if (const double seconds = std::max(first.candidates[0].estimate, least) + second; seconds < to_beat)
      best = parts, to_beat = seconds / kGainOfMoreParts;
  }
  return best;
}

bool may_gain_from_split(const Variant& range, const Product& product) {
  constexpr int64_t kFullTile = int64_t{128} * 128;  // a smaller one is slower for each result
  return !product.epilogue.live && product.n().is_constant() && product.n() != 0 &&
         product.depth().is_constant() &&
         range.most < kFullTile * product.machine.card_multiprocessors() / product.n().constant();
}

}  // namespace

void split_sums(Program& program) {
  std::multimap<size_t, Step> added;
  for (size_t i = 0; i < program.steps.size(); ++i) {
    Step& step = program.steps[i];
    for (Variant& range : step.variants) {
      const auto* matmul = range.as<TiledMatmul>();
      if (matmul == nullptr || step.prepares() || !may_gain_from_split(range, matmul->product)) continue;
      const Product product = matmul->product;
      const int64_t parts = best_parts(range, product);
      if (parts == 1) continue;
      // The buffer holds only the rows of this range.
      const View sums = program.allocate(DType::F32, dense({parts, range.most, product.n()}))
                            .with(layout_of_sums(product, parts));
      added.emplace(i, Step{{first_half(range, product, sums)}, sums, step.layers, step.summary});
      range = second_half(range, product, sums);
    }
  }
  program.insert(std::move(added));
}

}  // namespace ingot::codegen
