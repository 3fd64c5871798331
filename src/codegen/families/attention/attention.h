// The attention kernels: kernels/attention/.
#pragma once

#include "codegen/families/families.h"

namespace ingot::codegen {

constexpr int64_t kLongestSequence = 1 << 29;  // kernels/attention/sequence.cuh says why

// What the cost models count at some sizes.
struct AttentionWork {
  int64_t heads, queries, keys;  // heads of all sequences; the keys that a block visits
};

struct Attention {
  Machine machine;
  ir::op::Attention op;
  std::vector<View> inputs;  // in the primitive's order
  View result;
  std::optional<Live> live;
  // Where several blocks share the keys of a head: how many, and what they write in the result's place.
  Size splits = 1;
  std::optional<View> parts;
  std::optional<View> factors;  // for a result of 8 bits: what to multiply it by, as [heads, value size]

  DType dtype() const { return inputs[0].dtype; }
  Size batches() const { return result.layout.size(0); }
  Size heads() const { return result.layout.size(1); }
  Size queries() const { return result.layout.size(2); }  // if packed, of all sequences
  Size keys() const { return inputs[1].layout.size(2); }
  Size head_size() const { return inputs[0].layout.size(3); }
  Size value_size() const { return result.layout.size(3); }
  Size sequences() const { return op.is_packed() ? inputs[3].layout.size(0) - 1 : batches(); }
  Size longest_keys() const { return op.is_packed() ? min(op.longest[1], keys()) : keys(); }
  // The score function only hides keys, and the same ones from every query, as padding does.
  bool hides_keys() const;
  // The maximum of unscaled scores is the maximum of scaled ones only under a positive scale.
  bool has_score() const { return (!op.score.empty() && !hides_keys()) || !(op.scale > 0); }
  // The Hopper kernel stores by TMA too. Where that cannot work, the tiled one serves.
  bool runs_on_wgmma() const;

  // Matrix instructions take head sizes in such steps. MFMA's is 64 bytes.
  int head_step() const { return machine.has_mfma() ? 64 / size_of(dtype()) : 16; }
  int padded_head_size() const {
    return static_cast<int>(round_up(head_size().max(), head_step()).constant());
  }
  // A block holds only so many columns of the result.
  int value_parts() const {
    return static_cast<int>(blocks_of(value_size().max(), machine.has_mfma() ? 8 * head_step() : 256));
  }
  int part_width() const {
    return static_cast<int>(
        round_up(blocks_of(value_size().max(), value_parts()), value_parts() > 1 ? 64 : 16).constant());
  }
  // How many runs of this many queries kernels/attention/sequence.cuh tells apart.
  Size runs(int queries_each) const;
  Size blocks(int queries_each) const { return runs(queries_each) * splits * value_parts(); }
  // Shared memory for the list of tiles to visit. More than any GPU has, if it cannot number them.
  int list_bytes(int tile_keys) const;
  AttentionWork work_at(const SymbolValues& at) const;
  Footprint footprint(Rate rate) const;
};

// On the Hopper kernel or the tiled one. TMA must be able to describe q, k and v.
class FastAttention : public Problem {
 public:
  FastAttention(const Family& of, Attention what)
      : Problem(of, "attention", what.footprint(what.machine.tiled_rate(what.dtype()))),
        attention(std::move(what)) {}

  // A range that no candidate suits gets the plain kernel.
  Variants split(const Cuts& cuts) const override;

  const Attention attention;

 private:
  // Gives a variant its problem and candidates, for its sample, in a range of at most `most_keys`.
  virtual void add_candidates(Variant& variant, int64_t most_keys) const = 0;
};

Variants fast_attention(const Attention& attention);
Variants sm90_attention(const Attention& attention);
Variants narrow_attention(const Attention& attention, const NodeContext& context);
Variants tiled_attention(const Attention& attention);
Variants plain_attention(const Attention& attention);
Variants merge_splits(const Attention& attention);

// How many neighbouring heads of keys or values are the same one.
int64_t repeats_of(const View& view);

// The members that kernels/attention/sequence.cuh needs.
void render_sequences(Writer& writer, const Attention& attention);
// The members that kernels/attention/query_block.cuh needs. `writes` is whether it stores results itself.
void render_query_block(Writer& writer, const Attention& attention, int tile_keys, bool writes);

}  // namespace ingot::codegen
