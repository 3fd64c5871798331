// Attention in 8 bits: kernels/attention/narrow_operands.cuh, then narrow.cuh.
#include "codegen/families/attention/attention.h"
#include "codegen/render/tma.h"
#include "codegen/steps/ranges.h"

namespace ingot::codegen {
namespace {

using Rounding = ir::op::Attention::Rounding;

class NarrowAttention : public Problem {
 public:
  NarrowAttention(const Attention& attention, View tiles, View scales)
      : Problem({"attention/narrow.cuh", "narrow_attention", true}, "narrow_attention",
                footprint_of(attention, tiles, scales)),
        attention_(attention),
        tiles_(std::move(tiles)),
        scales_(std::move(scales)) {}

  Variants split(const Cuts& cuts) const override {
    Variants variants = split_range(attention_.keys(), cuts.wanting({}),
                                    {product(attention_.result.layout.shape()), attention_.keys()});
    for (Variant& variant : variants) {
      const AttentionWork work = attention_.work_at(variant.sample);
      variant.problem = shared_from_this();
      variant.key =
          formatted("narrow attention {}x{}x{} size={},{} to {}", work.heads, work.queries, work.keys,
                    attention_.head_size(), attention_.value_size(), attention_.result.dtype);
      variant.contents = {{scales_, [](int64_t) { return std::bit_cast<int32_t>(0.01F); }}};
      for (const int groups : {3, 2})
        variant.candidates.push_back({formatted("{}", groups * 64), estimate(work, groups), groups});
      variant.sort_candidates();
    }
    return variants;
  }

  Resources resources(const Candidate& candidate) const override {
    const int groups = candidate.as<int>();
    return {attention_.blocks(groups * 64), groups * 128, (groups + kStages * 4) * 64 * 128 + 128};
  }

  Rendered render(const Candidate& candidate, const Hints& hints) const override {
    Writer writer(*this, candidate, hints);
    writer.constant("groups", candidate.as<int>()), writer.constant("stages", kStages);
    render_tensor_map(writer, "tiles", tiles_, 128, 64);
    writer.load_function("scales", scales_, {"matrix", "i"}, 1);
    render_query_block(writer, attention_, Rounding::kTile, true);
    return writer.finish();
  }

 private:
  static constexpr int kStages = 4;

  static Footprint footprint_of(Attention attention, const View& tiles, const View& scales) {
    Footprint touched = attention.footprint(Rate::Narrow);
    touched.accesses.erase(touched.accesses.begin(), touched.accesses.begin() + 3);
    return touched.read(tiles).read(scales);
  }

  // The clocks of a tile: its groups share the tensor cores and the exponentials, and one's waits show in
  // part.
  double estimate(const AttentionWork& work, int groups) const {
    constexpr double kGroup = 620, kWaits = 1000, kEnds = 4500;
    const Machine& machine = attention_.machine;
    const int64_t blocks = work.heads * blocks_of(work.queries, int64_t{groups} * 64);
    return machine.seconds_of(
        static_cast<double>(blocks_of(blocks, machine.multiprocessors())) *
        (kEnds + static_cast<double>(blocks_of(work.keys, Rounding::kTile)) * (groups * kGroup + kWaits)));
  }

  Attention attention_;
  View tiles_, scales_;
};

}  // namespace

Variants narrow_attention(const Attention& attention, const NodeContext& context) {
  constexpr int kThreads = 256;
  const Size matrices = attention.batches() * attention.heads(),
             query_tiles = ceil_div(attention.queries(), Rounding::kTile),
             other_tiles = 2 * ceil_div(attention.keys(), Rounding::kTile);
  // The tuner fills them with noise of this type, all of which is also a number in the other.
  const View tiles = context.allocate(DType::F8,
                                      dense({matrices, (query_tiles + other_tiles) * Rounding::kTile, 128})),
             scales =
                 context.allocate(DType::F32, dense({matrices, query_tiles * Rounding::kTile + other_tiles}));
  const auto render = [=](Writer& writer) {
    writer.alias("Half", stored_type(attention.dtype()));
    writer.size_function("matrices", matrices);
    writer.constant("head_size", attention.head_size().constant());
    writer.constant("value_size", attention.value_size().constant());
    writer.constant("samples", Rounding::kSamples);
    writer.typed("float", "least_peak", literal(Rounding::kLeastPeak, DType::F32));
    writer.size_function("heads", attention.heads());
    writer.size_function("queries", attention.queries()), writer.size_function("keys", attention.keys());
    for (int i = 0; i < 3; ++i)
      writer.load_function({"qkv"[i]}, attention.inputs[i], {"batch", "head", "row", "column"}, 8);
    writer.address_functions("tiles", tiles, {"matrix", "row", "column"}, true);
    writer.write_function(scales, {"matrix", "i"}, 1, 0, "write_scale");
  };
  context.emit(
      untuned({"attention/narrow_operands.cuh", "round_operands"}, "round_attention_operands",
              Footprint().read(attention.inputs).write(tiles).write(scales),
              {matrices * (query_tiles + other_tiles), kThreads, 128 + kThreads * 8 * 4, 1, 4}, render),
      tiles);
  return only<NarrowAttention>(attention, tiles, scales);
}

}  // namespace ingot::codegen
