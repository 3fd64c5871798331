// Renders kernels/attention/sm90.cuh.
#include <algorithm>
#include <numeric>

#include "codegen/families/attention/attention.h"
#include "codegen/render/tma.h"

namespace ingot::codegen {
namespace {

struct HopperTiles {
  int groups = 1, keys = 64, resident = 1;
  int stages = 0, shared_bytes = 0;
};

// Gives the ring what kernels/attention/sm90.cuh leaves. False if registers or shared memory do not suffice.
bool fit(const Attention& attention, int64_t most_keys, HopperTiles& tiles) {
  const int value_size = attention.part_width();
  const bool keeps_more = attention.has_score() || attention.hides_keys() || attention.op.is_packed() ||
                          attention.op.block_size > 0;
  const int registers = tiles.keys * 3 / 4 + value_size / 2 + (keeps_more ? 44 : 36);
  if (registers > std::min(255, 512 / (tiles.groups * tiles.resident) / 8 * 8)) return false;
  const int key_panels = (attention.padded_head_size() + 63) / 64, value_panels = (value_size + 63) / 64;
  const int fixed =
      tiles.groups * std::max(key_panels, value_panels) * 64 * 128 + 128 + attention.list_bytes(tiles.keys);
  const int stage = (key_panels + value_panels) * tiles.keys * 128;
  const int useful = static_cast<int>(std::clamp<int64_t>(blocks_of(most_keys, tiles.keys), 1, 4));
  tiles.stages = std::min((attention.machine.shared_bytes_for(tiles.resident) - fixed) / stage, useful);
  tiles.shared_bytes = fixed + tiles.stages * stage;
  return tiles.stages >= std::min(useful, 2);
}

// A tile is visited if any block of the layout that it touches is visible. This is how many it touches.
double overhang(const Attention& attention, int64_t tile) {
  const int64_t block = attention.op.block_size;
  return block == 0 ? 1
                    : static_cast<double>(tile + block - std::gcd(tile, block)) / static_cast<double>(block);
}

// It counts the clocks of the busiest multiprocessor. The constants follow the tuner's timings on an H100.
double estimate_seconds(const Attention& attention, const SymbolValues& at, const HopperTiles& tiles) {
  constexpr double kSoftmaxKey = 3, kScoredKey = 4.5, kColumnsPerClock = 32;  // for one key and warpgroup
  constexpr int kKeysAroundTile = 4;
  // TMA is slow on rows that are no multiple of 64 bytes, and a block's warpgroups share what it brings.
  constexpr double kRaggedKey = 16;
  // A block's start and end leave the multiprocessor idle, unless another block is there.
  constexpr double kLoneEnds = 4500, kSharedEnds = 1700, kHiddenByResident = 150;
  constexpr double kCausalShare = 0.7;
  const AttentionWork work = attention.work_at(at);
  const int64_t blocks = work.heads * blocks_of(work.queries, int64_t{tiles.groups} * 64);
  const auto rounds = static_cast<double>(blocks_of(blocks, attention.machine.multiprocessors()));
  const auto keys = static_cast<double>(blocks_of(work.keys, tiles.keys) * (tiles.keys + kKeysAroundTile));
  const double each_key = (attention.has_score() ? kScoredKey : kSoftmaxKey) +
                          (attention.padded_head_size() + attention.part_width()) / kColumnsPerClock;
  const double fetch = divisible(bytes_for(attention.dtype(), attention.head_size()), 64) ? 0 : kRaggedKey;
  const double ends = std::min<double>(rounds, tiles.resident) > 1
                          ? kSharedEnds - kHiddenByResident * tiles.resident
                          : kLoneEnds;
  const ir::Band& band = attention.op.band;
  const double visited = (band.before == ir::Band::kAll) != (band.after == ir::Band::kAll) ? kCausalShare : 1;
  return attention.machine.seconds_of(rounds * (ends + keys * std::max(tiles.groups * each_key, fetch) *
                                                           visited * overhang(attention, tiles.groups * 64) *
                                                           overhang(attention, tiles.keys)));
}

class Sm90Attention : public FastAttention {
 public:
  explicit Sm90Attention(const Attention& what)
      : FastAttention({"attention/sm90.cuh", "attention", true}, what) {}

  Resources resources(const Candidate& candidate) const override {
    const auto& tiles = candidate.as<HopperTiles>();
    return {attention.blocks(tiles.groups * 64), tiles.groups * 128, tiles.shared_bytes, 1, tiles.resident};
  }

  // Blocks that differ in length must start with the longest.
  bool can_reverse() const override {
    const ir::op::Attention& op = attention.op;
    return !attention.parts && !op.is_packed() && op.band.before == ir::Band::kAll &&
           op.band.after == ir::Band::kAll && outgrows_l2(3 * product(attention.result.layout.shape()));
  }

  Rendered render(const Candidate& candidate, const Hints& hints) const override {
    const auto& tiles = candidate.as<HopperTiles>();
    Writer writer(*this, candidate, hints);
    writer.alias("Half", stored_type(attention.dtype()));
    writer.constant("groups", tiles.groups);
    writer.constant("stages", tiles.stages);
    render_tensor_map(writer, "q", attention.inputs[0], 64, 64);
    render_tensor_map(writer, "k", attention.inputs[1], 64, tiles.keys);
    render_tensor_map(writer, "v", attention.inputs[2], 64, tiles.keys);
    if (!attention.parts && !attention.factors)
      render_tensor_map(writer, "out", attention.result, 64, 16, true);
    writer.direction_function();
    render_query_block(writer, attention, tiles.keys, attention.parts || attention.op.is_packed());
    return writer.finish();
  }

 private:
  // The stages depend on the range, so each has a problem of its own, and shares no kernel by name.
  void add_candidates(Variant& variant, int64_t most_keys) const override {
    variant.problem = std::make_shared<Sm90Attention>(*this);
    for (const auto& [groups, resident] :
         {std::pair{1, 2}, {1, 3}, {1, 4}, {2, 1}, {2, 2}, {3, 1}, {4, 1}, {1, 1}}) {
      if (attention.parts && groups > 1) continue;
      for (const int keys : {32, 48, 64, 80, 96, 112, 128}) {
        if (keys < 64 && attention.head_size().max() <= 256) continue;
        HopperTiles tiles{groups, keys, resident};
        if (int64_t{groups - 1} * 64 >= attention.queries().max() || !fit(attention, most_keys, tiles))
          continue;
        variant.candidates.push_back({formatted("{}x{}_resident{}", groups * 64, keys, resident),
                                      estimate_seconds(attention, variant.sample, tiles), tiles});
      }
    }
  }
};

}  // namespace

Variants sm90_attention(const Attention& attention) { return only<Sm90Attention>(attention); }

}  // namespace ingot::codegen
