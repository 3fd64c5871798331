// Picks the attention kernel for each range of sizes.
#include "codegen/families/attention/attention.h"

#include <algorithm>
#include <limits>

#include "codegen/render/tma.h"
#include "codegen/steps/ranges.h"

namespace ingot::codegen {
namespace {

// The share of a layout's blocks that are taken to be visible, since it may not be known before a run.
constexpr int64_t kBlocksPerVisible = 8;

bool suits_tiles(const Attention& attention) {
  return has_tiled_kernels(attention.dtype()) && attention.head_size().min() > 0 &&
         attention.value_size().min() > 0 &&
         bytes_for(attention.dtype(), attention.head_size().max()) <= 1024 && attention.keys().max() > 0;
}

// Twice the number of pairs of a query and a key that the band leaves.
Size twice_visible_pairs(const ir::Band& band, const Size& queries, const Size& keys) {
  const auto twice_triangle = [](const Size& n) { return max(n, 0) * (max(n, 0) - 1); };
  const auto twice_ramp = [&](const Size& from) {
    return twice_triangle(from + queries) - twice_triangle(from);
  };
  // Of the pairs whose key is below its query plus `offset`.
  const auto twice_below = [&](const Size& offset) { return twice_ramp(offset) - twice_ramp(offset - keys); };
  const auto limits = [&](int64_t reach) {
    return reach != ir::Band::kAll && reach < std::max(queries.max(), keys.max());
  };
  const Size shift = band.from_end ? keys - queries : 0;
  return (limits(band.after) ? twice_below(shift + band.after + 1) : 2 * queries * keys) -
         (limits(band.before) ? twice_below(shift - band.before) : 0);
}

// Sequences of equal length, a scattered layout, and a cache that is half full after the queries.
std::vector<Content> contents_at(const Attention& attention, const SymbolValues& at) {
  std::vector<Content> contents;
  const int64_t sequences = std::max<int64_t>(attention.sequences().evaluate(at), 1);
  for (int side = 0; side < 2 && attention.op.is_packed(); ++side) {
    const int64_t rows = std::min(attention.inputs[side].layout.size(2).evaluate(at),
                                  sequences * attention.op.longest[side].evaluate(at));
    contents.push_back({attention.inputs[3 + side], [=](int64_t i) { return i * rows / sequences; }});
  }
  if (attention.op.block_size > 0) {
    contents.push_back({attention.inputs[attention.op.layout_input()], [](int64_t i) {
                          constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
                          return int64_t{static_cast<uint64_t>(i) * kGoldenRatio <
                                         UINT64_MAX / kBlocksPerVisible};
                        }});
  }
  if (attention.op.band.placed) {
    const int64_t place = (attention.keys() - attention.queries()).evaluate(at) / 2;
    contents.push_back({attention.inputs[attention.op.place_input()], [=](int64_t) { return place; }});
  }
  return contents;
}

std::string key_at(const Attention& attention, const SymbolValues& at) {
  const ir::op::Attention& op = attention.op;
  const AttentionWork work = attention.work_at(at);
  return formatted(
      "attention {} {} {}x{}x{} size={},{} band={},{} blocks={} score={}{}{}",
      attention.runs_on_wgmma() ? "wgmma" : to_string(attention.machine.arithmetic_for(attention.dtype())),
      attention.dtype(), work.heads, work.queries, work.keys, attention.head_size().max(),
      attention.value_size().max(), op.band.before, op.band.after, op.block_size,
      op.score.instructions.size(),
      op.is_packed()   ? " packed"
      : op.band.placed ? " placed"
                       : "",
      attention.factors ? " narrow" : "");
}

// Whether the fast kernels can apply the epilogue. Few queries would lose the kernels that are made for them.
bool can_narrow(const Attention& attention, const Epilogue& epilogue) {
  const std::vector<ir::Instruction>& work = epilogue.expr.instructions;
  const auto is_by_column = [](const View& view) {
    return view.dtype == DType::F32 && !varies_along(view.layout, 0) && !varies_along(view.layout, 2);
  };
  return is_narrow(epilogue.result.dtype) && work.size() == 3 && work[2].fn == ir::Fn::Mul &&
         work[2].arguments[0] != work[2].arguments[1] && epilogue.operands.size() == 1 &&
         is_by_column(epilogue.operands[0]) && suits_tiles(attention) && is_half(attention.dtype()) &&
         !attention.machine.has_mfma() && attention.queries().max() > 32 &&
         attention.value_size().is_constant() && divisible(attention.value_size(), 32) &&
         attention.value_size().max() <= 256 && attention.head_size().max() <= 256 &&
         (attention.keys().min() > 0 || attention.keys() == attention.queries()) &&
         is_vector(attention.result.layout, 3, 8);
}

Variants lower_attention(Attention attention, const NodeContext& context) {
  const ir::op::Attention& op = attention.op;
  if (const int64_t longest = std::max(attention.keys().max(), attention.queries().max());
      longest >= kLongestSequence) {
    fail(ErrorKind::Compile, "attention may have {} tokens, and the limit is {}; narrow the dynamic ranges",
         longest, kLongestSequence - 1);
  }
  if (op.is_narrow) return narrow_attention(attention, context);
  const auto plain = [&] { return plain_attention(attention); };
  if (!suits_tiles(attention)) return plain();
  for (int i = 0; i < 3; ++i) attention.inputs[i] = tma_operand(context.inputs[i], context);
  // Neighbouring lanes read neighbouring keys of a bias. One from a table has its heads innermost.
  for (size_t i = op.first_score_input(); i < context.inputs.size(); ++i) {
    const Layout& layout = context.inputs[i].layout;
    if (context.inputs[i].buffer != View::kNoBuffer && varies_along(layout, 2) && varies_along(layout, 3) &&
        layout.axes[3].back().stride.min() > 1)
      attention.inputs[i] = tma_operand(context.inputs[i], context);
  }
  if (attention.factors) return fast_attention(attention);
  return unless_empty(attention.keys(), attention.result, fast_attention(attention), plain);
}

}  // namespace

int64_t repeats_of(const View& view) {
  const Axis& heads = view.layout.axes[1];
  return !heads.empty() && heads.back().stride == 0 && heads.back().size.is_constant()
             ? heads.back().size.constant()
             : 1;
}

bool Attention::hides_keys() const {
  const std::vector<ir::Instruction>& all = op.score.instructions;
  if (all.empty() || all.back().fn != ir::Fn::Select || op.block_size > 0 || !(op.scale > 0)) return false;
  const auto is_score = [&](int i) { return all[i].fn == ir::Fn::Operand && all[i].operand == 0; };
  const auto is_hidden = [&](int i) {
    return all[i].fn == ir::Fn::Scalar &&
           all[i].scalar == ir::Scalar(-std::numeric_limits<double>::infinity());
  };
  const auto reads_score = [&](const ir::Instruction& each) {
    return std::ranges::any_of(each.arguments, is_score);
  };
  const auto varies = [](const View& view) { return varies_along(view.layout, 2); };
  const int then = all.back().arguments[1], otherwise = all.back().arguments[2];
  return ((is_score(then) && is_hidden(otherwise)) || (is_hidden(then) && is_score(otherwise))) &&
         std::none_of(all.begin(), all.end() - 1, reads_score) &&
         std::none_of(inputs.begin() + static_cast<int64_t>(op.first_score_input()), inputs.end(), varies);
}

bool Attention::runs_on_wgmma() const {
  return machine.has_wgmma_for(dtype()) && (factors || (result.dtype == dtype() && tma_can_describe(result) &&
                                                        divisible(value_size(), row_alignment(dtype()))));
}

Size Attention::runs(int queries_each) const {
  return heads() * (op.is_packed() ? floor_div(queries(), queries_each) + sequences() + 2
                                   : batches() * ceil_div(queries(), queries_each));
}

int Attention::list_bytes(int tile_keys) const {
  constexpr int64_t kMostTiles = 1 << 14;
  if (op.block_size == 0) return 0;
  const int64_t tiles = blocks_of(longest_keys().max(), tile_keys);
  return tiles > kMostTiles ? machine.target->shared_bytes
                            : static_cast<int>(round_up(2 * (tiles + 1), 16).constant());
}

AttentionWork Attention::work_at(const SymbolValues& at) const {
  const int64_t count = sequences().evaluate(at), share = op.is_packed() ? std::max<int64_t>(count, 1) : 1;
  int64_t seen = keys().evaluate(at) / share;
  if (op.band.before != ir::Band::kAll && op.band.after != ir::Band::kAll)
    seen = std::min(seen, std::min(op.band.before, seen) + std::min(op.band.after, seen) + 128);
  return {count * heads().evaluate(at) * value_parts(), queries().evaluate(at) / share,
          blocks_of(seen, op.block_size > 0 ? kBlocksPerVisible : 1)};
}

Footprint Attention::footprint(Rate rate) const {
  const auto operations = [&]() -> Size {
    if (op.block_size > 0) return 0;  // the layout is data
    // So are the lengths of packed sequences. Equal ones make the least work.
    const Size share = op.is_packed() ? max(sequences(), 1) : 1;
    return sequences() * heads() * (head_size() + value_size()) *
           twice_visible_pairs(op.band, floor_div(queries(), share), floor_div(keys(), share));
  };
  return Footprint()
      .read(inputs)
      .read(factors ? std::vector{*factors} : std::vector<View>{})
      .count(op.is_packed() ? live : std::nullopt)
      .evaluate(op.score)
      .write(parts.value_or(result))
      .multiply(rate, operations);
}

Variants FastAttention::split(const Cuts& cuts) const {
  const Size keys = attention.longest_keys();
  const Shape sizes{product(attention.result.layout.shape()), attention.keys(), attention.head_size(),
                    attention.sequences(), product(attention.op.longest)};
  Variants variants;
  for (const Variant& range : split_range(keys, cuts.wanting({64, 128}), sizes)) {
    // Small blocks serve best while each can have a multiprocessor to itself.
    SymbolValues lengths;
    for (const Symbol& symbol : keys.symbols()) lengths[symbol.name] = range.sample.at(symbol.name);
    for (Variant& variant : split_range(
             attention.runs(64), cuts.wanting({attention.machine.multiprocessors()}), sizes, lengths)) {
      variant.when = range.when & variant.when;
      variant.key = key_at(attention, variant.sample);
      variant.contents = contents_at(attention, variant.sample);
      add_candidates(variant, range.most);
      variant.sort_candidates();
      if (variant.candidates.empty() && attention.parts) return {};
      if (variant.candidates.empty())
        variant.problem = plain_attention(attention)[0].problem, variant.candidates = {{}};
      variants.push_back(std::move(variant));
    }
  }
  if (!attention.parts) return variants;
  // A split over keys serves long sequences alone, and its parts cannot be compared in a timing.
  variants.back().when = {};
  variants.back().candidates.resize(1);
  return {variants.back()};
}

Variants fast_attention(const Attention& attention) {
  return attention.runs_on_wgmma() ? sm90_attention(attention) : tiled_attention(attention);
}

bool attention_can_write(const View& result) {
  return !is_half(result.dtype) || tma_can_describe(result) ||
         !divisible(result.layout.size(3), row_alignment(result.dtype));
}

Variants lower_op(const ir::op::Attention& op, const NodeContext& context) {
  Epilogue epilogue = context.epilogue;
  Attention attention{context.machine, op, context.inputs, epilogue.result, epilogue.live};
  if (epilogue.expr.empty()) return lower_attention(attention, context);
  if (can_narrow(attention, epilogue)) {
    attention.factors = epilogue.operands[0].regrouped({{1}, {3}});
    return lower_attention(attention, context);
  }
  attention.result = context.allocate(attention.dtype(), dense(context.node->shape));
  context.emit(lower_attention(attention, context), attention.result);
  epilogue.operands.insert(epilogue.operands.begin(), attention.result), epilogue.value.reset();
  return lower_pointwise(epilogue);
}

}  // namespace ingot::codegen
