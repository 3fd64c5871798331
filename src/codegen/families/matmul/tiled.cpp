// Renders kernels/matmul/tiled.cuh, and ieee.cuh, which shares its loader.
#include "codegen/families/matmul/tiled.h"

#include <algorithm>
#include <span>

#include "codegen/render/epilogue.h"

namespace ingot::codegen {
namespace {

struct Tiles {
  int m, n, warps_m, warps_n, row_bytes, stages;
  int slices = 0;        // of k, for ieee.cuh alone
  bool unrolls = false;  // four chunks of k and not two: fewer instructions run, but they crowd their cache

  int warps() const { return warps_m * warps_n * std::max(slices, 1); }
  int shared_bytes() const {
    const int padding = slices > 0 ? row_bytes * 8 : 0;
    return std::max(((m + n) * row_bytes + padding) * stages, m * n * 4 * slices);
  }
  int sums(int lanes) const { return m * n / warps_m / warps_n / lanes; }  // registers of a thread
  std::string name() const {
    return formatted("{}x{}_warps{}_depth{}{}", m, n, warps(), row_bytes, unrolls ? "_unrolled" : "");
  }
};

constexpr std::array<Tiles, 14> kMmaTiles{{{128, 256, 2, 4, 64, 4},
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
constexpr std::array<Tiles, 29> kIeeeTiles{
    {{128, 256, 4, 2, 64, 2, 1},
     {128, 256, 4, 2, 64, 2, 1, true},
     {128, 256, 4, 2, 128, 2, 1},
     {256, 128, 8, 1, 64, 2, 1},
     {128, 192, 4, 2, 128, 2, 1},
     {128, 128, 4, 2, 64, 2, 1},
     {128, 128, 4, 1, 64, 2, 1},
     {128, 128, 4, 1, 128, 2, 2},
     {128, 96, 4, 1, 128, 2, 2},
     {128, 96, 4, 1, 64, 2, 1},
     {256, 64, 8, 1, 64, 2, 1},
     {128, 64, 4, 1, 64, 2, 1},
     {64, 128, 2, 1, 256, 2, 4},
     {64, 96, 2, 1, 256, 2, 4},
     {64, 96, 2, 1, 128, 2, 2},
     {64, 64, 2, 1, 128, 2, 4},
     {32, 96, 1, 1, 256, 2, 8},
     {32, 64, 1, 1, 256, 2, 8},
     {128, 32, 4, 1, 128, 2, 1},
     {32, 32, 1, 1, 256, 2, 8},
     // Warps of 48 rows fill the GPU at the sizes between those of the others.
     {192, 128, 4, 2, 64, 2, 1},
     {192, 128, 4, 2, 64, 2, 1, true},
     {192, 128, 4, 2, 128, 2, 1},
     {192, 64, 4, 1, 64, 2, 1},
     {192, 64, 4, 1, 128, 2, 2},
     {96, 192, 2, 2, 128, 2, 2},
     {96, 128, 2, 2, 64, 2, 1},
     {96, 128, 2, 2, 128, 2, 2},
     {48, 128, 1, 2, 256, 2, 4}}};
// In 64 KiB. A tile's sides must each hold the rows that its threads copy at once.
constexpr std::array<Tiles, 12> kMfmaTiles{{{256, 256, 2, 4, 64, 2},
                                            {256, 128, 2, 2, 64, 2},
                                            {128, 128, 2, 2, 64, 2},
                                            {128, 128, 2, 2, 128, 2},
                                            {256, 64, 4, 1, 64, 2},
                                            {128, 64, 2, 2, 128, 2},
                                            {64, 128, 2, 2, 128, 2},
                                            {64, 64, 2, 2, 128, 2},
                                            {64, 32, 2, 2, 128, 2},
                                            {32, 32, 2, 2, 128, 2},
                                            {128, 32, 4, 1, 128, 2},
                                            {64, 16, 2, 1, 128, 2}}};

struct TileCounts {
  int64_t blocks, k_tiles;
};

// Clocks that both estimates below count for each tile: its start, and each result's share of the epilogue.
double clocks_around_loop(const Tiles& tiles) {
  constexpr double kStart = 400, kResultsPerClock = 12;
  return tiles.m * tiles.n / kResultsPerClock + kStart;
}

// In clocks of the busiest compute unit. It has never been compared with timings. A k tile takes at least a
// load's latency, which only the blocks that share the unit hide.
double clocks_on_mfma(const Machine& machine, DType dtype, const TileCounts& counts, const Tiles& tiles) {
  constexpr double kLatency = 800, kL2Rate = 32, kLaunch = 8000, kBarrier = 100;
  const Card& card = machine.target->card;
  const double m = tiles.m, n = tiles.n, simds = std::min(tiles.warps_m * tiles.warps_n, 4) / 4.0;
  const double multiply =
      2 * m * n / size_of(dtype) / (is_half(dtype) ? card.half_flops : card.float_flops) / simds;
  const double shared = (m * (1 + tiles.warps_n) + n * (1 + tiles.warps_m)) / card.shared_rate;
  const double busy = std::max({multiply, shared, (m + n) / kL2Rate}) * tiles.row_bytes;
  const int64_t rounds = blocks_of(counts.blocks, machine.card_multiprocessors());
  const auto resident = static_cast<double>(
      std::clamp<int64_t>(rounds, 1, machine.target->shared_bytes / tiles.shared_bytes()));
  const double k_tile = std::max(busy, kLatency / resident) +
                        (kBarrier + (m + n) * tiles.row_bytes / card.shared_rate) / resident;
  return kLaunch + static_cast<double>(rounds) *
                       (static_cast<double>(counts.k_tiles) * k_tile + clocks_around_loop(tiles));
}

// In clocks of the busiest multiprocessor. The three limits are for each 32 bytes of k.
double clocks_on_mma(const Machine& machine, DType dtype, const TileCounts& counts, const Tiles& tiles) {
  constexpr double kSumsPerClock = 80, kL2Rate = 40, kBarrier = 150, kLaunch = 4000;
  constexpr double kAloneSlowdown = 1.35;  // with registers for one block only, nothing hides its barriers
  const double m = tiles.m, n = tiles.n;
  const double multiply =
      (machine.arithmetic_for(dtype) == Arithmetic::Tf32x3 ? 3 : 1) * m * n / kSumsPerClock;
  const double shared =
      (m * (1 + tiles.warps_n) + n * (1 + tiles.warps_m)) * 32 / machine.target->card.shared_rate;
  const double k_tile =
      kBarrier + std::max({multiply, shared, (m + n) * 32 / kL2Rate}) * tiles.row_bytes / 32;
  const double alone = tiles.warps_m * tiles.warps_n * tiles.sums(32) > 512 ? kAloneSlowdown : 1;
  const auto rounds = static_cast<double>(blocks_of(counts.blocks, machine.card_multiprocessors()));
  return kLaunch +
         rounds * alone * (static_cast<double>(counts.k_tiles) * k_tile + clocks_around_loop(tiles));
}

// The same for ieee.cuh, which is bound by the instructions that its four schedulers issue.
double clocks_on_fma(const Machine& machine, DType /*dtype*/, const TileCounts& counts, const Tiles& tiles) {
  constexpr double kLoad = 4, kCopy = 14, kBarrier = 120, kLaunch = 4000, kFirstLoad = 1500, kLoneWarp = 1.25;
  const int64_t rounds = blocks_of(counts.blocks, machine.card_multiprocessors());
  const int64_t resident = std::clamp<int64_t>(
      std::min(machine.target->card.shared_bytes / (tiles.shared_bytes() + kReservedSharedBytes),
               machine.target->card.registers / ((tiles.sums(32) + 64) * tiles.warps() * 32)),
      1, rounds);
  const double sums = tiles.sums(32), chunks = tiles.row_bytes / 16.0,
               sharing = static_cast<double>(resident);
  const double lane_rows = tiles.m / 4.0 / tiles.warps_m;
  const double issued =
      chunks * tiles.warps_m * tiles.warps_n * (4 * sums + kLoad * (lane_rows + sums / lane_rows)) +
      chunks * (tiles.m + tiles.n) / 32 * kCopy;
  const double k_tile = issued / 4 * (resident * tiles.warps() < 8 ? kLoneWarp : 1) + kBarrier / sharing;
  return kLaunch + static_cast<double>(rounds) * (static_cast<double>(counts.k_tiles) * k_tile +
                                                  (kFirstLoad + clocks_around_loop(tiles)) / sharing);
}

// What differs between the kernels.
struct TiledKernel {
  std::string_view header, body;
  std::span<const Tiles> tiles;
  double (*clocks)(const Machine&, DType, const TileCounts&, const Tiles&);
};

TiledKernel kernel_for(const Product& product) {
  if (product.machine.has_mfma()) return {"matmul/cdna.cuh", "matmul", kMfmaTiles, clocks_on_mfma};
  if (product.arithmetic() == Arithmetic::Ieee)
    return {"matmul/ieee.cuh", "ieee_matmul", kIeeeTiles, clocks_on_fma};
  return {"matmul/sm80.cuh", "matmul", kMmaTiles, clocks_on_mma};
}

Family tiled_family(const Product& product) {
  return {kernel_for(product).header, kernel_for(product).body, true, Grouping::TiledMatmul, 80};
}

Footprint partial_footprint(Product product, const View& sums) {
  product.epilogue = {.result = product.epilogue.result};
  Footprint footprint = product.footprint();
  std::erase_if(footprint.accesses, [](const Access& access) { return access.is_written; });
  return footprint.write(sums);
}

}  // namespace

TiledMatmul::TiledMatmul(const Product& of)
    : Matmul(tiled_family(of), of, of.footprint()), epilogue_(of.epilogue) {}

TiledMatmul::TiledMatmul(const Product& of, const View& sums)
    : Matmul(tiled_family(of), of, partial_footprint(of, sums)),
      split_k_(sums.layout.size(1).constant()),
      epilogue_{.value = DType::F32, .result = sums.regrouped({{0, 1}, {2}, {3}})} {}

Variants TiledMatmul::split(const Cuts& cuts) const {
  Variants variants = product.split_by_rows(cuts);
  for (Variant& variant : variants) add_candidates(variant);
  return variants;
}

Resources TiledMatmul::resources(const Candidate& candidate) const {
  const auto& tiles = candidate.as<Tiles>();
  const Target& target = *product.machine.target;
  const int threads = tiles.warps() * target.wave_threads;
  // Left alone, the compiler would take the registers of a second block.
  const bool is_light = product.machine.has_mfma() || (tiles.slices > 0 && tiles.sums(32) <= 64 &&
                                                       tiles.row_bytes * (tiles.m + tiles.n) <= 16384);
  const bool pairs = is_light && threads == 256 && 2 * tiles.shared_bytes() <= target.shared_bytes;
  return {product.batches() * split_k_ * ceil_div(product.m(), tiles.m) * ceil_div(product.n(), tiles.n),
          threads, tiles.shared_bytes(), 1, pairs ? 2 : 1};
}

Rendered TiledMatmul::render(const Candidate& candidate, const Hints& hints) const {
  const auto& tiles = candidate.as<Tiles>();
  Writer writer(*this, candidate, hints);
  render_element(writer, product.machine, product.a.dtype, {product.depth()});
  writer.constant("tile_m", tiles.m), writer.constant("tile_n", tiles.n);
  writer.constant("warps_m", tiles.warps_m), writer.constant("warps_n", tiles.warps_n);
  writer.constant("row_bytes", tiles.row_bytes), writer.constant("stages", tiles.stages);
  writer.constant("split_k", split_k_), writer.constant("split_bytes", kSplitBytes);
  if (tiles.slices > 0) writer.constant("unrolled_chunks", tiles.unrolls ? 4 : 2);
  const Size tap_bytes = bytes_for(product.a.dtype, product.depth());
  writer.flag("whole_steps",
              divisible(tap_bytes, 16) && divisible(tap_bytes * product.taps(), tiles.row_bytes));
  writer.flag("convolution", product.patches.has_value());
  const Names coordinates{"batch", "row", "column"};
  Names pixel{"image", "plane", "h", "w", "c"};
  if (product.a.layout.rank() < 5) pixel.erase(pixel.begin() + 1);
  if (product.patches)
    product.patches->render(writer, product.a, formatted("group_channels = {}", product.depth()));
  writer.address_functions("a", product.a, product.patches ? pixel : coordinates);
  writer.address_functions("b", product.b, coordinates);
  writer.size_function("m", product.m());
  writer.live_function(product.m());
  writer.size_function("n", product.n());
  writer.size_function("depth", product.depth());
  writer.size_function("taps", product.taps());
  const int lanes = std::min(widest_lanes({epilogue_.result}, product.n()), tiles.slices > 0 ? 4 : 8);
  writer.lanes(lanes);
  render_epilogue(writer, epilogue_, coordinates, lanes);
  return writer.finish();
}

void TiledMatmul::add_candidates(Variant& variant) const {
  const Machine& machine = product.machine;
  const DType dtype = product.a.dtype;
  const Arithmetic arithmetic = machine.arithmetic_for(dtype);
  const auto at = [&](const Size& size) { return size.evaluate(variant.sample); };
  const int64_t batches = at(product.batches()), m = at(product.m()), n = at(product.n()),
                taps = at(product.taps()), depth = at(product.depth());
  variant.problem = shared_from_this();
  variant.key = formatted("{} {} {}x{}x{}x{}x{} operands={}", dtype, arithmetic, batches, m, n, taps, depth,
                          epilogue_.operands.size());
  if (split_k_ > 1) variant.key += formatted(" split={}", split_k_);
  variant.candidates.clear();
  const int64_t bytes = blocks_of(bytes_for(dtype, depth), 16) * 16 * taps,
                part_bytes =
                    std::min(bytes, blocks_of(blocks_of(bytes, kSplitBytes), split_k_) * kSplitBytes);
  const TiledKernel kernel = kernel_for(product);
  for (const Tiles& tiles : kernel.tiles) {
    const bool spills = tiles.slices == 0 && arithmetic != Arithmetic::Tensor &&
                        tiles.sums(machine.target->wave_threads) > 64;
    const bool is_for_narrow_groups = tiles.warps_m > 1 && tiles.warps_n == 1 && tiles.n <= 32;
    if (spills || (is_for_narrow_groups && n > tiles.n) ||
        tiles.shared_bytes() > machine.target->shared_bytes)
      continue;
    const TileCounts counts{batches * split_k_ * blocks_of(m, tiles.m) * blocks_of(n, tiles.n),
                            blocks_of(part_bytes, tiles.row_bytes)};
    variant.candidates.push_back({tiles.name() + (split_k_ > 1 ? formatted("_split{}", split_k_) : ""),
                                  machine.seconds_of(kernel.clocks(machine, dtype, counts, tiles)), tiles});
  }
  variant.sort_candidates();
}

Variants lower_tiled_product(const Product& product) { return only<TiledMatmul>(product); }

}  // namespace ingot::codegen
