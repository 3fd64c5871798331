// Batches of small matrices whose rows TMA and cp.async cannot load: kernels/matmul/small_matrices.cuh.
#include "codegen/families/matmul/product.h"
#include "codegen/render/epilogue.h"

namespace ingot::codegen {

Variants lower_small_matrices(const Product& product) {
  // A warp waits for memory at each step along k, and only the warps of other matrices hide that.
  constexpr int64_t kLongestSide = 64, kMostResults = 2048, kLongestDepth = 256, kFewestMatrices = 32;
  constexpr int kWarps = 4;
  if (!is_half(product.a.dtype) || product.machine.has_mfma() || product.epilogue.live ||
      product.batches().max() < kFewestMatrices || product.depth().max() > kLongestDepth)
    return {};
  const int64_t tile_m = blocks_of(product.m().max(), 16) * 16, tile_n = blocks_of(product.n().max(), 8) * 8;
  if (std::max(tile_m, tile_n) > kLongestSide || tile_m * tile_n > kMostResults) return {};

  const int64_t pitch = tile_n | 8;  // four rows of sums then cover all banks
  const Resources resources{ceil_div(product.batches(), kWarps), kWarps * 32,
                            static_cast<int>(kWarps * tile_m * pitch * 4)};
  return untuned(
      {"matmul/small_matrices.cuh", "small_matrices"}, "matmul_small", product.footprint(), resources,
      [=](Writer& writer) {
        writer.alias("Half", stored_type(product.a.dtype));
        writer.constant("tile_m", tile_m), writer.constant("tile_n", tile_n), writer.constant("pitch", pitch);
        writer.flag("ragged", !divisible(product.depth(), 32));
        writer.size_function("batches", product.batches());
        writer.size_function("m", product.m()), writer.size_function("n", product.n());
        writer.size_function("depth", product.depth());
        const Names coordinates{"batch", "row", "column"};
        writer.load_function("a", product.a, coordinates, widest_lanes({product.a}, product.depth()));
        writer.load_function("b", product.b, coordinates, widest_lanes({product.b}, product.depth()));
        const int lanes = std::min(widest_lanes({product.epilogue.result}, product.n()), 4);
        writer.lanes(lanes);
        render_epilogue(writer, product.epilogue, coordinates, lanes);
      });
}

}  // namespace ingot::codegen
