// Renders kernels/attention/sm90.cuh.
#include <algorithm>
#include <numeric>

#include "codegen/attention.h"
#include "codegen/tma.h"

namespace ingot::codegen {
namespace {

struct HopperTiles {
  int groups = 1, keys = 64, resident = 1;
  int stages = 0, shared_bytes = 0;
};

std::string name_of(const HopperTiles& tiles) {
  return formatted("{}x{}_resident{}", tiles.groups * 64, tiles.keys, tiles.resident);
}

Rendered render(const AttentionProblem& problem, const HopperTiles& tiles) {
  Writer writer;
  writer.configure(formatted("using Half = {};", stored_type(problem.result.dtype)));
  writer.configure(formatted("static constexpr int groups = {}, stages = {};", tiles.groups, tiles.stages));
  render_tensor_map(writer, "q", problem.inputs[0], 64, 64);
  render_tensor_map(writer, "k", problem.inputs[1], 64, tiles.keys);
  render_tensor_map(writer, "v", problem.inputs[2], 64, tiles.keys);
  if (!problem.parts) render_tensor_map(writer, "out", problem.result, 64, 16, true);
  // The others' blocks differ in length, and the longest must start first.
  const bool is_even = !problem.parts && !problem.op.is_packed() &&
                       problem.op.band.before == ir::Band::kAll && problem.op.band.after == ir::Band::kAll;
  writer.direction_function(is_even ? 3 * product(problem.result.layout.shape()) : 0);
  render_query_block(writer, problem, tiles.keys, problem.parts || problem.op.is_packed());
  return writer.finish({"attention_" + name_of(tiles), "attention/sm90.cuh", "attention",
                        problem.blocks(tiles.groups * 64), tiles.groups * 128, tiles.shared_bytes, 1,
                        tiles.resident});
}

// Gives the ring what kernels/attention/sm90.cuh leaves. False if registers or shared memory do not suffice.
bool fit(const AttentionProblem& problem, int64_t most_keys, HopperTiles& tiles) {
  const int value_size = problem.part_width();
  const bool keeps_more = problem.has_score() || problem.op.is_packed() || problem.op.block_size > 0;
  const int registers = tiles.keys * 3 / 4 + value_size / 2 + (keeps_more ? 44 : 36);
  if (registers > std::min(255, 512 / (tiles.groups * tiles.resident) / 8 * 8)) return false;
  const int key_panels = (problem.padded_head_size() + 63) / 64, value_panels = (value_size + 63) / 64;
  const int fixed =
      tiles.groups * std::max(key_panels, value_panels) * 64 * 128 + 128 + problem.list_bytes(tiles.keys);
  const int stage = (key_panels + value_panels) * tiles.keys * 128;
  const int useful = static_cast<int>(std::clamp<int64_t>(blocks_of(most_keys, tiles.keys), 1, 4));
  tiles.stages = std::min(((kSharedBytes + 1024) / tiles.resident - 1024 - fixed) / stage, useful);
  tiles.shared_bytes = fixed + tiles.stages * stage;
  return tiles.stages >= std::min(useful, 2);
}

// A tile is visited if any block of the layout that it touches is visible. This is how many it touches.
double overhang(const AttentionProblem& problem, int64_t tile) {
  const int64_t block = problem.op.block_size;
  return block == 0 ? 1
                    : static_cast<double>(tile + block - std::gcd(tile, block)) / static_cast<double>(block);
}

// In clocks of the busiest multiprocessor, with constants from the tuner's timings on an H100.
double estimate_seconds(const AttentionProblem& problem, const SymbolValues& at, const HopperTiles& tiles) {
  const AttentionWork work = work_at(problem, at);
  const int64_t blocks = work.heads * blocks_of(work.queries, int64_t{tiles.groups} * 64);
  const auto rounds = static_cast<double>(blocks_of(blocks, kMultiprocessors));
  const auto keys = static_cast<double>(blocks_of(work.keys, tiles.keys) * (tiles.keys + 4));
  const double each_key =
      (problem.has_score() ? 4.5 : 3) + (problem.padded_head_size() + problem.part_width()) / 32.0;
  // TMA is slow on rows that are no multiple of 64 bytes, and a block's warpgroups share what it brings.
  const double fetch = divisible(problem.head_size(), 32) ? 0 : 16;
  // A block's start and end leave the multiprocessor idle, unless another block is there.
  const double ends = std::min<double>(rounds, tiles.resident) > 1 ? 1700 - 150 * tiles.resident : 4500;
  const ir::Band& band = problem.op.band;
  const double visited = (band.before == ir::Band::kAll) != (band.after == ir::Band::kAll) ? 0.7 : 1;
  return rounds *
         (ends + keys * std::max(tiles.groups * each_key, fetch) * visited *
                     overhang(problem, tiles.groups * 64) * overhang(problem, tiles.keys)) /
         kClockHertz;
}

}  // namespace

std::vector<Candidate> sm90_attention_candidates(const std::shared_ptr<const AttentionProblem>& problem,
                                                 const SymbolValues& at, int64_t most_keys) {
  std::vector<Candidate> candidates;
  for (const auto& [groups, resident] :
       {std::pair{1, 2}, {1, 3}, {1, 4}, {2, 1}, {2, 2}, {3, 1}, {4, 1}, {1, 1}}) {
    if (problem->parts && groups > 1) continue;
    for (const int keys : {32, 48, 64, 80, 96, 112, 128}) {
      if (keys < 64 && problem->head_size().max() <= 256) continue;
      HopperTiles tiles{groups, keys, resident};
      if (int64_t{groups - 1} * 64 >= problem->queries().max() || !fit(*problem, most_keys, tiles)) continue;
      candidates.push_back({name_of(tiles), estimate_seconds(*problem, at, tiles),
                            [problem, tiles] { return render(*problem, tiles); }});
    }
  }
  return candidates;
}

}  // namespace ingot::codegen
