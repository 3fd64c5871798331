// Renders kernels/attention/tiled.cuh.
#include "codegen/families/attention/attention.h"

namespace ingot::codegen {
namespace {

struct QueryTiles {
  int queries, keys;
};

constexpr std::array<QueryTiles, 7> kQueryTiles{
    {{128, 64}, {128, 32}, {64, 64}, {64, 32}, {32, 64}, {32, 16}, {64, 16}}};

// On MFMA the queries stay in registers, and keys are padded for reads of twice the width.
int shared_bytes(const Attention& attention, const QueryTiles& tiles) {
  const int element = size_of(attention.dtype());
  const int key_pitch = attention.padded_head_size() * element + attention.machine.target->wave_threads / 2;
  return ((attention.machine.has_mfma() ? 0 : tiles.queries) + 2 * tiles.keys) * key_pitch +
         2 * tiles.keys * (attention.part_width() * element + 16) + attention.list_bytes(tiles.keys);
}

// It counts the clocks of the busiest multiprocessor. Each warp reads every key and value from shared memory.
double estimate_seconds(const Attention& attention, const SymbolValues& at, const QueryTiles& tiles) {
  constexpr double kLaunch = 4000, kBarrier = 200, kL2Rate = 64;
  const Machine& machine = attention.machine;
  const AttentionWork work = attention.work_at(at);
  const int64_t blocks = work.heads * blocks_of(work.queries, tiles.queries);
  const double row_bytes =
      (attention.padded_head_size() + attention.part_width()) * size_of(attention.dtype());
  const double each_tile =
      kBarrier +
      tiles.keys * row_bytes * (tiles.queries / 16.0 / machine.target->card.shared_rate + 1 / kL2Rate);
  const int64_t rounds = blocks_of(blocks, machine.card_multiprocessors());
  return machine.seconds_of(kLaunch +
                            each_tile * static_cast<double>(rounds * blocks_of(work.keys, tiles.keys)));
}

class TiledAttention : public FastAttention {
 public:
  explicit TiledAttention(const Attention& what)
      : FastAttention(
            {what.machine.has_mfma() ? "attention/cdna.cuh" : "attention/sm80.cuh", "attention", true},
            what) {}

  Resources resources(const Candidate& candidate) const override {
    const auto& tiles = candidate.as<QueryTiles>();
    return {attention.blocks(tiles.queries), tiles.queries / 16 * attention.machine.target->wave_threads,
            shared_bytes(attention, tiles)};
  }

  Rendered render(const Candidate& candidate, const Hints& hints) const override {
    Writer writer(*this, candidate, hints);
    render_element(writer, attention.machine, attention.dtype(),
                   {attention.head_size(), attention.value_size()});
    render_query_block(writer, attention, candidate.as<QueryTiles>().keys, true);
    for (int i = 0; i < 3; ++i)
      writer.address_functions({"qkv"[i]}, attention.inputs[i], {"batch", "head", "row", "column"});
    return writer.finish();
  }

 private:
  void add_candidates(Variant& variant, int64_t /*most_keys*/) const override {
    const Machine& machine = attention.machine;
    variant.problem = shared_from_this();
    for (const QueryTiles tiles : kQueryTiles) {
      // Only a split is so short of queries that 32 of them should take long tiles.
      if (attention.parts ? tiles.queries != 32 : tiles.keys > tiles.queries) continue;
      // The last gives each of CDNA's four SIMDs a wave where heads are too wide for longer tiles.
      if (tiles.queries == 64 && tiles.keys == 16 && (!machine.has_mfma() || variant.candidates.size() > 1))
        continue;
      if (shared_bytes(attention, tiles) > machine.target->portable_shared_bytes) continue;
      variant.candidates.push_back({formatted("{}x{}", tiles.queries, tiles.keys),
                                    estimate_seconds(attention, variant.sample, tiles), tiles});
    }
  }
};

}  // namespace

Variants tiled_attention(const Attention& attention) { return only<TiledAttention>(attention); }

}  // namespace ingot::codegen
