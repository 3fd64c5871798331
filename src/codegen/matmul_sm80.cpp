// Renders kernels/matmul/sm80.cuh.
#include <algorithm>
#include <memory>

#include "codegen/map.h"
#include "codegen/matmul.h"

namespace ingot::codegen {
namespace {

struct Tiles {
  int m, n, warps_m, warps_n, row_bytes, stages;

  int shared_bytes() const { return (m + n) * row_bytes * stages; }
  int sums() const { return m * n / warps_m / warps_n / 32; }  // registers of a thread
  std::string name() const { return formatted("{}x{}_warps{}_depth{}", m, n, warps_m * warps_n, row_bytes); }
};

constexpr std::array<Tiles, 14> kTiles{{{128, 256, 2, 4, 64, 4},
                                        {256, 128, 4, 2, 64, 4},
                                        {128, 128, 2, 2, 64, 4},
                                        {128, 128, 2, 2, 128, 3},
                                        {128, 128, 2, 4, 128, 3},
                                        {256, 64, 4, 1, 64, 4},
                                        {128, 64, 2, 2, 64, 4},
                                        {128, 64, 2, 2, 128, 3},
                                        {64, 128, 2, 2, 128, 3},
                                        {64, 64, 2, 2, 128, 4},
                                        {64, 32, 2, 2, 128, 6},
                                        {32, 32, 2, 2, 128, 8},
                                        {128, 32, 4, 1, 128, 3},
                                        {64, 16, 4, 1, 128, 3}}};
static_assert(std::all_of(kTiles.begin(), kTiles.end(), [](const Tiles& t) {
  return (t.m + t.n) * t.row_bytes * t.stages <= kPortableSharedBytes;
}));

Size taps_of(const Product& product) { return product.patches ? product.b.layout.size(0) : 1; }

Rendered render(const Machine& machine, const Product& product, const Tiles& tiles) {
  Writer writer;
  render_element(writer, machine, product.a.dtype);
  writer.configure(
      formatted("static constexpr int tile_m = {}, tile_n = {}, warps_m = {}, warps_n = {}, row_bytes = {}, "
                "stages = {};",
                tiles.m, tiles.n, tiles.warps_m, tiles.warps_n, tiles.row_bytes, tiles.stages));
  writer.flag("convolution", product.patches.has_value());
  const Names coordinates{"batch", "row", "column"};
  if (const auto& patches = product.patches) {
    render_window(writer, patches->window, patches->taps, product.a.layout.shape(), patches->output);
  }
  writer.address_functions("a", product.a, product.patches ? Names{"image", "h", "w", "c"} : coordinates);
  writer.address_functions("b", product.b, coordinates);
  writer.size_function("m", product.m());
  writer.live_function(product.live(), product.m());
  writer.size_function("n", product.n());
  writer.size_function("depth", product.b.layout.size(2));
  writer.size_function("taps", taps_of(product));
  const int lanes = widest_lanes({product.finish.result}, product.n());
  writer.member(formatted("static constexpr int lanes = {};", lanes));
  render_finish(writer, product.finish, coordinates, lanes);
  const Size blocks = product.batches() * ceil_div(product.m(), tiles.m) * ceil_div(product.n(), tiles.n);
  return writer.finish({formatted("{}_{}", product.patches ? "convolution" : "matmul", tiles.name()),
                        "matmul/sm80.cuh", "matmul", blocks, tiles.warps_m * tiles.warps_n * 32,
                        tiles.shared_bytes()});
}

// In clocks of the busiest multiprocessor, for each 32 bytes of k.
double estimate_seconds(const Product& product, const SymbolValues& at, const Tiles& tiles,
                        Arithmetic arithmetic) {
  constexpr std::array kSlowness{1, 3, 6};
  const int64_t blocks = product.batches().evaluate(at) * blocks_of(product.m().evaluate(at), tiles.m) *
                         blocks_of(product.n().evaluate(at), tiles.n);
  const int64_t row_bytes = product.b.layout.size(2).evaluate(at) * size_of(product.b.dtype);
  const auto steps = static_cast<double>(
      blocks_of(blocks_of(row_bytes, 16) * 16 * taps_of(product).evaluate(at), tiles.row_bytes));
  const double m = tiles.m, n = tiles.n;
  const double multiply = kSlowness.at(static_cast<size_t>(arithmetic)) * m * n / 80,
               shared = (m * (1 + tiles.warps_n) + n * (1 + tiles.warps_m)) / 4, fetch = (m + n) * 32 / 40;
  const double step = 150 + std::max({multiply, shared, fetch}) * tiles.row_bytes / 32;
  // With registers for one block only, nothing hides its barriers.
  const double alone = tiles.warps_m * tiles.warps_n * tiles.sums() > 512 ? 1.35 : 1;
  const auto rounds = static_cast<double>(blocks_of(blocks, kMultiprocessors));
  return (4000 + rounds * alone * (steps * step + m * n / 12 + 400)) / kClockHertz;
}

}  // namespace

Variants lower_sm80_product(const Machine& machine, const Product& product) {
  const auto shared = std::make_shared<Product>(product);
  const Arithmetic arithmetic = machine.arithmetic_for(product.a.dtype);
  Variants variants = split_by_rows(product);
  for (Variant& variant : variants) {
    const SymbolValues& at = variant.sample;
    variant.problem = formatted("{} {} {}x{}x{}x{}x{} operands={}", product.a.dtype, arithmetic,
                                product.batches().evaluate(at), product.m().evaluate(at),
                                product.n().evaluate(at), taps_of(product).evaluate(at),
                                product.b.layout.size(2).evaluate(at), product.finish.operands.size());
    for (const Tiles& tiles : kTiles) {
      if (arithmetic != Arithmetic::Tensor && tiles.sums() > 64) continue;  // it would spill
      if (tiles.warps_n == 1 && tiles.n <= 32 && product.n().evaluate(at) > tiles.n)
        continue;  // for narrow groups
      variant.candidates.push_back({tiles.name(), estimate_seconds(product, at, tiles, arithmetic),
                                    [machine, shared, tiles] { return render(machine, *shared, tiles); }});
    }
    sort_candidates(variant);
  }
  return variants;
}

}  // namespace ingot::codegen
