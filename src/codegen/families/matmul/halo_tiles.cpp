#include "codegen/families/matmul/halo_tiles.h"

#include <algorithm>
#include <cmath>

#include "base/format.h"

namespace ingot::codegen {
namespace {

int64_t chunks_of(const HaloShape& shape, const HaloTiles& tiles) {
  return blocks_of(tiles.slice * shape.element_bytes, 16);
}

int64_t depths_of(const HaloShape& shape, const HaloTiles& tiles) {
  return blocks_of(shape.taps[1] * shape.taps[2] * chunks_of(shape, tiles), 2);
}

int64_t steps_of(const HaloShape& shape, const HaloTiles& tiles) {
  return shape.taps[0] * shape.channels / tiles.slice;
}

int64_t halo_side(const HaloShape& shape, int side, int64_t pixels) {
  return (shape.unpooled(side, pixels) - 1) * shape.window.stride[side] +
         (shape.taps[1 + side] - 1) * shape.window.dilation[side] + 1;
}

int64_t halo_elements(const HaloShape& shape, const HaloTiles& tiles) {
  const int64_t rows = halo_side(shape, 0, tiles.height), columns = halo_side(shape, 1, tiles.width);
  return rows * (shape.gathers() ? (columns - 1) * shape.stem_channels + tiles.slice : columns * tiles.slice);
}

// Sets the pitch, so that the eight pixels that a warp reads at once lie in different banks.
int64_t lay_out_halo(const HaloShape& shape, HaloTiles& tiles) {
  const int64_t rows = halo_side(shape, 0, tiles.height), columns = halo_side(shape, 1, tiles.width);
  if (!shape.gathers()) {
    tiles.pitch = static_cast<int>(chunks_of(shape, tiles) | 1) * 16;
    return rows * columns * tiles.pitch;
  }
  // In words. The next row of the tile should start a few banks after this one's end.
  const int64_t step = shape.window.stride[1] * shape.stem_channels,
                least = blocks_of((columns - 1) * shape.stem_channels + step % 2, 2) +
                        chunks_of(shape, tiles) * 4;
  const auto gap = [&](int64_t words) {
    return (words * shape.window.stride[0] - (shape.unpooled(1, tiles.width) - 1) * step / 2 - 4) & 31;
  };
  int64_t best = least;
  for (int64_t words = least; words < least + 32; ++words) best = gap(words) < gap(best) ? words : best;
  tiles.pitch = 4 * static_cast<int>(best);
  return step % 2 == 0 ? blocks_of(rows * tiles.pitch, 16) * 16
                       : 2 * blocks_of(rows * tiles.pitch, 128) * 128 + 64;
}

// False if the block does not fit.
bool divide_multiprocessor(const HaloShape& shape, HaloTiles& tiles) {
  constexpr int kMostSums = 128, kOtherRegisters = 56, kMostResident = 6;
  const int sums = tiles.row_blocks * tiles.slab / 2;
  const int64_t weights = depths_of(shape, tiles) * 32 * tiles.slab;
  tiles.result_pitch = shape.pool ? tiles.slab * 2 | 64 : 0;
  const int64_t bytes = steps_of(shape, tiles) * weights + tiles.stages * lay_out_halo(shape, tiles) +
                        int64_t{16} * tiles.warps * tiles.row_blocks * tiles.result_pitch;
  const Target& target = *shape.machine.target;
  if (sums > kMostSums || bytes > target.shared_bytes) return false;
  const int registers = sums + 12 * tiles.row_blocks + kOtherRegisters + (shape.gathers() ? 16 : 0);
  tiles.shared_bytes = static_cast<int>(bytes);
  tiles.resident =
      std::clamp(std::min(target.card.registers / (registers * tiles.warps * 32),
                          target.card.shared_bytes / (tiles.shared_bytes + kReservedSharedBytes)),
                 1, kMostResident);
  return true;
}

// It counts the clocks of the busiest multiprocessor. Blocks that share one hide each other's phases. The
// constants are fitted to an H100, but for that of mma.
double halo_seconds(const HaloShape& shape, const HaloTiles& tiles) {
  constexpr double kLaunch = 2840, kLoadLatency = 600, kBarrier = 170, kWeightRate = 14.5, kMemoryRate = 11.4;
  constexpr double kCopy = 0.023, kGather = 0.06, kWarpStep = 26;  // the first two for each byte
  constexpr double kLoneDepth = 44, kResult = 2.7, kWgmmaSlowdown = 1.1, kMmaSlowdown = 1.6;
  const auto real = [](int64_t value) { return static_cast<double>(value); };
  const Machine& machine = shape.machine;
  const Card& card = machine.target->card;
  const int64_t slabs = blocks_of(shape.filters, tiles.slab);
  const int64_t count =
      slabs * shape.images * blocks_of(shape.height, tiles.height) * blocks_of(shape.width, tiles.width);
  const int64_t rounds = blocks_of(count, machine.multiprocessors());
  const double resident = real(std::clamp<int64_t>(rounds, 1, tiles.resident));
  const double rows = 16.0 * tiles.warps * tiles.row_blocks, depths = real(depths_of(shape, tiles));
  const double steps = real(steps_of(shape, tiles)),
               halo = real(halo_elements(shape, tiles) * shape.element_bytes);

  const bool has_wgmma = machine.target->has_wgmma;
  const double conflicts = shape.gathers()                   ? 1
                           : shape.window.stride[1] % 2 == 0 ? 3
                           : tiles.width % 8 == 0            ? 1
                                                             : 1.2;
  const double shared =
      rows * (conflicts + tiles.slab / (has_wgmma ? 64.0 : 16.0 * tiles.row_blocks)) * 32 / card.shared_rate;
  const double multiply = depths * std::max(shared, rows * tiles.slab * 32 / card.half_flops) *
                          (has_wgmma ? kWgmmaSlowdown : kMmaSlowdown);
  const double fill = halo * (shape.gathers() ? kGather : kCopy) + tiles.warps * kWarpStep;
  const double epilogue = rows * tiles.slab * (kResult * (shape.pool ? 2 : 1) + shape.epilogue_cost) / 128;
  const double busy = steps * (multiply + fill) + epilogue;
  const double wait = std::max(kLoadLatency / (shape.gathers() ? 1 : tiles.stages - 1) - multiply, 0.0);
  const double alone = steps * (std::max(multiply, depths * kLoneDepth) + fill / 2 + wait + kBarrier) +
                       2 * epilogue + (shape.tile_operands > 0 ? kLoadLatency : kBarrier);
  const double moved = real(int64_t{tiles.height} * tiles.width) *
                       real(shape.filters * (1 + shape.tile_operands) * shape.result_bytes +
                            shape.channels * shape.element_bytes) /
                       real(slabs);
  const std::array limits{busy, alone / resident, moved / kMemoryRate};
  double cubes = 0;  // limits that are close to each other add up in part
  for (const double limit : limits) cubes += limit * limit * limit;
  const double start = kLaunch + steps * depths * 32 * tiles.slab * resident / kWeightRate;
  return machine.seconds_of(start + real(blocks_of(rounds, static_cast<int64_t>(resident))) * resident *
                                        std::cbrt(cubes));
}

std::set<int> slabs_for(const HaloShape& shape) {
  const int64_t filters = shape.filters;
  if (filters <= 16 && !shape.pool) return {16};
  std::set<int> slabs;
  for (const int64_t most : {32, 64, 128, 192})
    slabs.insert(static_cast<int>(blocks_of(blocks_of(filters, blocks_of(filters, most)), 32) * 32));
  return slabs;
}

std::vector<int> slices_for(const HaloShape& shape) {
  constexpr int kWidestSlice = 160, kMostDepths = 40;  // a step is unrolled
  if (shape.gathers()) return {static_cast<int>(shape.channels)};
  const int chunk = 16 / shape.element_bytes;
  std::vector<int> slices;
  for (int slice = kWidestSlice; slice > 0; slice -= chunk) {
    if (shape.channels % slice == 0 && (slice > chunk || slices.empty()) &&
        depths_of(shape, {.slice = slice}) <= kMostDepths)
      slices.push_back(slice);
  }
  return slices;
}

// The best sides and ring for a block's other figures.
std::optional<Candidate> best_of(const HaloShape& shape, HaloTiles tiles) {
  const int64_t pixels = int64_t{16} * tiles.warps * tiles.row_blocks;
  std::set<int64_t> widths{8, 16, 32, 64, pixels};
  if (shape.pool) widths.insert({3, 4, 7});
  for (const int parts : {1, 2, 3, 4, 7})
    widths.insert(std::clamp<int64_t>(blocks_of(shape.width, parts), 1, pixels));
  std::optional<Candidate> best;
  for (const int64_t width : widths) {
    const int64_t height = std::max<int64_t>(shape.height, 1);
    int64_t tallest = pixels / shape.unpooled(1, width);
    while (tallest > 0 && shape.unpooled(0, tallest) * shape.unpooled(1, width) > pixels) --tallest;
    if (tallest == 0) continue;
    tiles.width = static_cast<int>(width);
    tiles.height = static_cast<int>(blocks_of(height, blocks_of(height, tallest)));
    for (const int stages : {2, 3}) {
      tiles.stages = stages;
      if (!divide_multiprocessor(shape, tiles)) continue;
      if (const double seconds = halo_seconds(shape, tiles); !best || seconds < best->estimate)
        best = {"", seconds, tiles};
    }
  }
  if (!best) return best;
  tiles = best->as<HaloTiles>();
  best->name = formatted("{}x{}x{}_warps{}x{}_slice{}_stages{}", tiles.height, tiles.width, tiles.slab,
                         tiles.warps, tiles.row_blocks, tiles.slice, tiles.stages);
  return best;
}

}  // namespace

std::string to_string(const HaloShape& shape) {
  const ir::Window& window = shape.window;
  return formatted(
      "halo {}x{}x{} of {} to {} taps {}x{}x{} stride {}x{} dilation {}x{}{}{} cost={} tiles={}",
      shape.images, shape.height, shape.width, shape.channels, shape.filters, shape.taps[0], shape.taps[1],
      shape.taps[2], window.stride[0], window.stride[1], window.dilation[0], window.dilation[1],
      shape.gathers() ? " gathered" : "",
      shape.pool ? formatted(" pooled {}/{}", shape.pool->size[0], shape.pool->window.stride[0]) : "",
      shape.epilogue_cost, shape.tile_operands);
}

std::vector<Candidate> halo_candidates(const HaloShape& shape) {
  std::vector<Candidate> candidates;
  for (const int slab : slabs_for(shape)) {
    for (const int slice : slices_for(shape)) {
      for (const auto& [warps, row_blocks] : {std::pair{4, 1}, {4, 2}, {4, 4}, {8, 1}, {8, 2}, {8, 4}}) {
        if (auto best =
                best_of(shape, {.warps = warps, .row_blocks = row_blocks, .slab = slab, .slice = slice}))
          candidates.push_back(std::move(*best));
      }
    }
  }
  return candidates;
}

}  // namespace ingot::codegen
