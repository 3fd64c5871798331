#include "codegen/families/attention/decode.h"

#include <algorithm>
#include <numeric>

#include "codegen/render/epilogue.h"
#include "codegen/steps/ranges.h"

namespace ingot::codegen {
namespace {

struct KeySharing {
  int splits, warps, held;  // `held` tiles are in flight for each warp
};

Footprint decoding_footprint(const Decoding& decoding) {
  Footprint footprint = decoding.attention.footprint(Rate::Half);
  for (const Slices& slices : decoding.writes) {
    footprint.read(slices.updates).read(slices.indices);
    footprint.accesses.push_back(
        {slices.data, true, bytes_for(slices.data.dtype, product(slices.updates.layout.shape()))});
  }
  return footprint;
}

class DecodeAttention : public Problem {
 public:
  explicit DecodeAttention(const Decoding& decoding)
      : Problem({.header = "attention/decode.cuh",
                 .body = "decode_attention",
                 .is_tuned = true,
                 .skips_l1 = true},
                "decode_attention", decoding_footprint(decoding)),
        decoding_(decoding),
        attention_(decoding_.attention),
        repeats_(std::gcd(repeats_of(attention_.inputs[1]), repeats_of(attention_.inputs[2]))) {
    while (repeats_ % group_ != 0) --group_;
  }

  // As many blocks share a head's keys as leave each a multiprocessor.
  Variants split(const Cuts& /*cuts*/) const override {
    constexpr double kLaunch = 5000;
    constexpr int64_t kKeysOfBlock = 128;
    const int64_t multiprocessors = attention_.machine.multiprocessors();
    const Size tasks = this->tasks();
    Variants variants = split_range(tasks, {{multiprocessors / 8, multiprocessors / 4, multiprocessors / 2}},
                                    {tasks, attention_.keys()});
    const int64_t size = std::max(attention_.head_size().max(), attention_.value_size().max());
    for (Variant& variant : variants) {
      int splits = power_of_two(blocks_of(attention_.keys().max(), kKeysOfBlock), 8);
      while (splits > 1 && splits * std::min(variant.most, tasks.max()) > multiprocessors) splits /= 2;
      // Each takes at most half of a multiprocessor's registers.
      const KeySharing sharing{splits, size <= 64 ? 8 : 4, size <= 128 ? 2 : 1};
      variant.problem = shared_from_this();
      variant.key = formatted("decode attention {}x{} split={}", group_, size, splits);
      variant.candidates = {{formatted("split{}", splits), attention_.machine.seconds_of(kLaunch), sharing}};
    }
    return variants;
  }

  Resources resources(const Candidate& candidate) const override {
    const auto [splits, warps, held] = candidate.as<KeySharing>();
    const auto key = static_cast<int>(attention_.head_size().max()),
               value = static_cast<int>(attention_.value_size().max());
    const int rows = (group_ * (key + 8) + key + value) * 2, parts = (group_ * value / 4 + splits) * 32;
    return {tasks() * splits, warps * 32, rows + warps * (group_ * value * 4 + 64) + parts + 16, splits, 2};
  }

  Rendered render(const Candidate& candidate, const Hints& hints) const override {
    const auto& sharing = candidate.as<KeySharing>();
    const Names coordinates{"batch", "head", "row", "column"};
    const std::vector<View>& inputs = attention_.inputs;
    Writer writer(*this, candidate, hints);
    writer.alias("Half", stored_type(attention_.dtype()));
    writer.constant("splits", sharing.splits), writer.constant("held", sharing.held);
    writer.constant("group", group_), writer.constant("repeats", repeats_);
    writer.constant("head_size", attention_.head_size().constant());
    writer.constant("value_size", attention_.value_size().constant());
    writer.flag("reads_early", decoding_.reads_early);
    writer.flag("writes", !decoding_.writes.empty());
    render_sequences(writer, attention_);
    for (int i = 0; i < 3; ++i) writer.load_function({"qkv"[i]}, inputs[i], coordinates, 8);
    for (size_t i = 0; i < decoding_.writes.size(); ++i) {
      writer.load_function(formatted("new_{}", "kv"[i]), decoding_.writes[i].updates, coordinates, 8);
      writer.write_function(decoding_.writes[i].data, coordinates, 8, 0, formatted("write_{}", "kv"[i]));
    }
    if (!decoding_.writes.empty()) decoding_.writes[0].render_places(writer);
    const std::vector operands(inputs.begin() + attention_.op.first_score_input(), inputs.end());
    render_expression(writer, {attention_.op.score, attention_.dtype(), operands, attention_.result},
                      coordinates, 1);
    writer.write_function(attention_.result, coordinates, 4);
    return writer.finish();
  }

 private:
  Size tasks() const { return attention_.batches() * floor_div(attention_.heads(), group_); }

  const Decoding decoding_;
  const Attention& attention_;
  int64_t repeats_;
  int group_ = 8;  // query heads for each cluster
};

}  // namespace

bool suits_decoding(const Attention& attention) {
  const auto suits = [](const Size& size) {
    return size.is_constant() && size.max() <= 256 && divisible(size, 8);
  };
  return attention.machine.has_wgmma_for(attention.dtype()) && attention.queries() == 1 &&
         attention.keys().min() > 0 && attention.heads().is_constant() && !attention.op.is_packed() &&
         attention.op.block_size == 0 && suits(attention.head_size()) && suits(attention.value_size()) &&
         is_vector(attention.result.layout, 3, 4);
}

Variants decode_attention(const Decoding& decoding) { return only<DecodeAttention>(decoding); }

}  // namespace ingot::codegen
