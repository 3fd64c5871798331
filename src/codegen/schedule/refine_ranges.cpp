// Tiles that fill the GPU at the top of a range can leave a third of it idle further down. Such a range is
// cut again, wherever the cost model finds much better tiles.
#include <algorithm>
#include <bit>

#include "codegen/families/matmul/sm90.h"
#include "codegen/schedule/schedule.h"
#include "codegen/steps/ranges.h"

namespace ingot::codegen {
namespace {

constexpr double kToleratedLoss = 1.07;  // each cut costs more timing and a kernel

// The next place for a cut. A doubling has eight, at least the lowest tile apart.
int64_t limit_below(int64_t rows) {
  const auto doubling = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(rows - 1)));
  const int64_t step = std::max<int64_t>(doubling / 8, 64);
  return (rows - 1) / step * step;
}

MatmulTiles best_tiles(const MatmulShape& shape) {
  return std::ranges::min(matmul_candidates(shape), {},
                          [&](const MatmulTiles& tiles) { return estimate_seconds(shape, tiles); });
}

// The parts of `whole`, the highest first.
Variants refined(const Variant& whole, const Sm90Matmul& matmul) {
  const Product& product = matmul.product;
  const Size rows = product.rows();
  Variants parts{whole};
  MatmulTiles tiles = whole.candidates[0].as<MatmulTiles>();
  for (int64_t reached = rows.evaluate(whole.sample); reached > std::max<int64_t>(whole.least, 64);) {
    const int64_t limit = limit_below(reached);
    std::optional<SymbolValues> sample = sample_up_to(rows, limit, product.sizes());
    if (!sample) break;
    reached = rows.evaluate(*sample);
    if (reached < std::max<int64_t>(whole.least, 1)) break;
    sample->insert(whole.sample.begin(), whole.sample.end());  // the model's other dimensions
    const MatmulShape shape = shape_at(product, matmul.staging, *sample);
    const MatmulTiles best = best_tiles(shape);
    if (estimate_seconds(shape, tiles) <= kToleratedLoss * estimate_seconds(shape, best)) continue;

    tiles = best;
    parts.back().least = limit + 1;
    parts.back().when = parts.back().when & at_least(rows, limit + 1);
    Variant& lower = parts.emplace_back(whole);
    lower.when = whole.when & at_most(rows, limit);
    lower.most = limit;
    lower.sample = *sample, lower.is_exact = false;
    matmul.add_candidates(lower);
  }
  return parts;
}

}  // namespace

void refine_ranges(Program& program) {
  for (Step& step : program.steps) {
    Variants variants;
    for (Variant& variant : step.variants) {
      // The sizes do not say how many of a counted matmul's rows are live.
      if (const auto* matmul = variant.as<Sm90Matmul>();
          matmul != nullptr && variant.least < variant.most && !matmul->product.live()) {
        std::ranges::reverse_copy(refined(variant, *matmul), std::back_inserter(variants));
      } else {
        variants.push_back(std::move(variant));
      }
    }
    step.variants = std::move(variants);
  }
}

}  // namespace ingot::codegen
