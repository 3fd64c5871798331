// Renders what the attention kernels share, the plain kernel and the merge of splits.
#include <algorithm>

#include "codegen/families/attention/attention.h"
#include "codegen/families/map/map.h"

namespace ingot::codegen {
namespace {

void render_element_function(Writer& writer, const std::string& name, const View& view,
                             const Names& coordinates) {
  writer.function(formatted("u32 {}({})", name, parameters(coordinates)),
                  {formatted("return {}.lane[0];", writer.load(view, coordinates, 1))});
}

void render_zeroed(Writer& writer, ir::op::Attention::Zeroed zeroed) {
  writer.flag("zeroes_hidden", zeroed != ir::op::Attention::Zeroed::None);
  writer.flag("zeroes_nan", zeroed == ir::op::Attention::Zeroed::All);
}

void render_common(Writer& writer, const Attention& attention) {
  const ir::op::Attention& op = attention.op;
  const DType dtype = attention.dtype();
  const std::string number = computed_type(dtype);
  render_sequences(writer, attention);
  if (op.block_size > 0)
    render_element_function(writer, "block", attention.inputs[op.layout_input()],
                            {"batch", "head", "row", "column"});

  const Names coordinates{"batch", "head", "query", "key"};
  Names operands{"scaled"};
  for (size_t i = op.first_score_input(); i < attention.inputs.size(); ++i)
    operands.push_back(formatted("widen({}.lane[0])", writer.load(attention.inputs[i], coordinates, 1)));
  writer.function(
      formatted("{0} score({0} scaled, {1})", number, parameters(coordinates)),
      op.score.empty() ? Names{"return scaled;"} : render_expr(writer, op.score, operands, dtype));
}

// How many keys of different heads L2 holds with their values. Zero where the order of tasks does not matter.
int64_t rows_in_l2(const Attention& attention) {
  constexpr int64_t kBytes = 16 << 20, kFewQueries = 256;
  const ir::op::Attention& op = attention.op;
  if (op.band.before != ir::Band::kAll || op.band.after == ir::Band::kAll || op.is_packed() ||
      attention.parts || attention.queries().max() <= kFewQueries)
    return 0;
  return kBytes / bytes_for(attention.dtype(), (attention.head_size() + attention.value_size()).max()) *
         std::min<int64_t>(repeats_of(attention.inputs[1]), 64);
}

void render_split(Writer& writer, const Attention& attention) {
  writer.size_function("splits", attention.splits);
  writer.member(
      formatted("static constexpr Index statistics = {};", round_up(attention.value_size().max(), 8)));
}

}  // namespace

void render_sequences(Writer& writer, const Attention& attention) {
  const ir::op::Attention& op = attention.op;
  writer.typed(computed_type(attention.dtype()), "scale", literal(op.scale, attention.dtype()));
  writer.constant("before", std::min(op.band.before, kLongestSequence));
  writer.constant("after", std::min(op.band.after, kLongestSequence));
  writer.constant("block_size", std::min(op.block_size, kLongestSequence));
  writer.flag("from_end", op.band.from_end);
  writer.flag("placed", op.band.placed);
  writer.flag("packed", op.is_packed());
  render_zeroed(writer, op.zeroed);
  writer.size_function("heads", attention.heads());
  writer.size_function("head_size", attention.head_size());
  writer.size_function("value_size", attention.value_size());
  if (op.is_packed()) {
    writer.size_function("sequences", attention.sequences());
    writer.live_function(attention.queries());
    render_element_function(writer, "query_offset", attention.inputs[3], {"i"});
    render_element_function(writer, "key_offset", attention.inputs[4], {"i"});
  } else {
    writer.size_function("queries", attention.queries());
    writer.size_function("keys", attention.keys());
  }
  if (op.band.placed) {
    writer.function(
        "i64 place(Index batch)",
        {formatted("return {}.lane[0];", writer.load(attention.inputs[op.place_input()], {"batch"}, 1))});
  }
}

void render_query_block(Writer& writer, const Attention& attention, int tile_keys, bool writes) {
  writer.constant("tile_keys", tile_keys);
  writer.constant("head_size", attention.padded_head_size());
  writer.constant("value_size", attention.part_width());
  writer.constant("value_parts", attention.value_parts());
  writer.constant("list_bytes", attention.list_bytes(tile_keys));
  writer.flag("has_score", attention.has_score());
  writer.flag("hides_keys", attention.hides_keys());
  writer.flag("split", attention.parts.has_value());
  writer.constant("rows_in_l2", rows_in_l2(attention));
  if (rows_in_l2(attention) > 0) writer.size_function("all_heads", attention.batches() * attention.heads());
  render_common(writer, attention);
  if (attention.parts) render_split(writer, attention);
  writer.flag("narrows", attention.factors.has_value());
  if (attention.factors) {
    writer.alias("Narrow", stored_type(attention.result.dtype));
    writer.load_function("factors", *attention.factors, {"head", "column"}, 2);
    writer.address_functions("narrow", attention.result, {"batch", "head", "row", "column"}, true);
  }
  if (!writes || attention.factors) return;
  const View result = attention.parts.value_or(attention.result);
  const int lanes = is_vector(result.layout, 3, 2) ? 2 : 1;
  writer.lanes(lanes);
  writer.write_function(result, {"batch", "head", "row", "column"}, lanes);
}

Variants plain_attention(const Attention& attention) {
  constexpr int kThreads = 128;
  const DType dtype = attention.dtype();
  const int64_t held = std::clamp<int64_t>(blocks_of(attention.value_size().max(), 32), 1, 8);
  const Size warps = attention.runs(1) * ceil_div(attention.value_size(), held * 32);
  return untuned(
      {"attention/plain.cuh", "plain_attention"}, "plain_attention", attention.footprint(plain_rate(dtype)),
      {ceil_div(warps, kThreads / 32), kThreads, kThreads * sum_bytes(dtype)}, [=](Writer& writer) {
        writer.alias("Number", computed_type(dtype));
        writer.constant("held", held);
        render_common(writer, attention);
        writer.size_function("tasks", warps);
        const Names coordinates{"batch", "head", "row", "column"};
        for (int i = 0; i < 3; ++i) writer.load_function({"qkv"[i]}, attention.inputs[i], coordinates, 1);
        writer.write_function(attention.result, coordinates, 1);
      });
}

Variants merge_splits(const Attention& attention) {
  const Epilogue epilogue{.value = DType::F32, .result = attention.result};
  const int lanes = map_lanes(epilogue, attention.value_size());
  return lower_map({"attention/merge.cuh", "map"}, "merge_attention", Footprint().read(*attention.parts),
                   epilogue, lanes, [=](Writer& writer) {
                     const Names coordinates{"part", "head", "row", "column"};
                     render_split(writer, attention);
                     render_zeroed(writer, attention.op.zeroed);
                     writer.load_function("pair", *attention.parts, coordinates, 2);
                     writer.load_function("sums", *attention.parts, coordinates, lanes);
                     return Names{formatted(
                         "return merge_splits<Config>(*this, {0}, i / {1} / {2}, i / {1} % {2}, i % {1});",
                         literal(attention.has_score() ? 1 : attention.op.scale, DType::F32),
                         writer.size(attention.value_size()), writer.size(attention.queries()))};
                   });
}

}  // namespace ingot::codegen
