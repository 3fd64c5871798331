#include "codegen/families/attention/projected.h"

#include <algorithm>

#include "codegen/render/tma.h"

namespace ingot::codegen {
namespace {

constexpr int kPanel = 64, kLongest = 256;
constexpr int64_t kWidest = 8192;  // it keeps the estimates below within 64 bits

struct Projection {
  Attention attention;
  Product product;  // a matrix for each sequence, whose columns go by panels: q, k and v in some order
  Staging staging;
  std::array<int, 3> panels{};  // of q, k and v
  View out;                     // [sequence, row, heads * head size]

  Size length() const { return attention.queries(); }
  int64_t width() const { return out.layout.size(2).constant(); }
  int64_t heads_each() const { return kPanel / attention.head_size().constant(); }
  int64_t k_tiles() const { return blocks_of(product.depth().constant(), panel_width(product.a.dtype)); }
  Size tiles() const { return attention.batches() * (width() / kPanel); }
};

// From [1, sequences * length, 3 * width].
std::optional<View> by_panels(const View& view, const Size& sequences, const Size& length, int64_t width) {
  const auto split = reshape(view.layout, {sequences, length, 3, width / kPanel, kPanel});
  return split ? std::optional(view.with(regroup(*split, {{0}, {1}, {3, 2, 4}}))) : std::nullopt;
}

// Which third of the projection's columns an operand of attention is.
std::optional<int> third_of(const View& operand, const View& projected, int64_t width) {
  const Shape shape = operand.layout.shape();
  for (int third = 0; third < 3 && operand.buffer == projected.buffer; ++third) {
    const auto columns = slice(projected.layout, 2, third * width, width);
    const auto heads = columns ? reshape(*columns, {shape[0], shape[2], shape[1], shape[3]}) : std::nullopt;
    if (heads && permute(*heads, {0, 2, 1, 3}) == operand.layout) return third;
  }
  return std::nullopt;
}

bool is_plain_self_attention(const Attention& attention) {
  const Size head = attention.head_size(), width = attention.heads() * head;
  return attention.runs_on_wgmma() && !attention.parts && !attention.op.is_packed() &&
         attention.op.block_size == 0 && !attention.live && attention.queries() == attention.keys() &&
         attention.queries().min() <= kLongest && (head == 32 || head == 64) &&
         attention.value_size() == head && width.is_constant() && divisible(width, kPanel) &&
         width.max() <= kWidest;
}

bool is_plain_linear(const Product& product) {
  const Size depth = product.a.layout.size(2);
  return !product.patches && !product.gate && !product.transposed_b && product.b.is_weight &&
         product.batches() == 1 && !product.epilogue.live && !product.moments &&
         is_storage(product.a.dtype) && depth.is_constant() && depth.max() <= kWidest;
}

std::optional<Projection> match(const Product& projection, const Attention& attention) {
  if (!is_plain_self_attention(attention) || !is_plain_linear(projection)) return std::nullopt;
  const View& projected = projection.epilogue.result;
  const Size sequences = attention.batches(), length = attention.queries();
  const int64_t width = (attention.heads() * attention.head_size()).constant();
  if (projection.m() != sequences * length || projection.n() != 3 * width) return std::nullopt;

  Projection fused{attention, projection, {}, {}, attention.result.regrouped({{0}, {2}, {1, 3}})};
  for (int i = 0; i < std::ssize(attention.inputs); ++i) {
    const std::optional<int> third = i < 3 ? third_of(attention.inputs[i], projected, width) : std::nullopt;
    if (i < 3 ? !third : attention.inputs[i].buffer == projected.buffer) return std::nullopt;
    if (third) fused.panels[i] = *third;
  }
  // Results replace the queries, so those must not be the keys or values too.
  if (std::count(fused.panels.begin(), fused.panels.end(), fused.panels[0]) > 1) return std::nullopt;
  Epilogue& epilogue = fused.product.epilogue;
  std::vector<View*> views{&epilogue.result};
  for (View& operand : epilogue.operands) views.push_back(&operand);
  for (View* view : views) {
    const std::optional<View> reordered = by_panels(*view, sequences, length, width);
    if (!reordered) return std::nullopt;
    *view = *reordered;
  }
  const auto rows = reshape(projection.a.layout, {sequences, length, projection.a.layout.size(2)});
  if (!rows || !tma_can_describe(projection.a.with(*rows)) ||
      (!attention.factors && !tma_can_describe(fused.out)))
    return std::nullopt;
  fused.product.a.layout = *rows;
  fused.staging = plan_staging(fused.product, true);
  return fused;
}

// The two kernels' own, without the projection's result.
Footprint footprint_of(const Projection& fused) {
  Footprint footprint = fused.product.footprint().add(fused.attention.footprint(Rate::Half));
  std::erase_if(footprint.accesses, [&](const Access& access) {
    return access.view.buffer == fused.product.epilogue.result.buffer;
  });
  return footprint;
}

class ProjectedAttention : public Problem {
 public:
  explicit ProjectedAttention(const Projection& fused)
      : Problem({"attention/projected.cuh", "projected_attention", true}, "projected_attention",
                footprint_of(fused)),
        fused_(fused) {}

  Resources resources(const Candidate& candidate) const override {
    return sm90_resources(fused_.product, candidate.as<MatmulTiles>());
  }
  std::optional<View> streamed_weights() const override { return fused_.product.b; }
  bool can_reverse() const override { return can_reverse_product(fused_.product); }

  Rendered render(const Candidate& candidate, const Hints& hints) const override {
    const auto& tiles = candidate.as<MatmulTiles>();
    Writer writer(*this, candidate, hints);
    render_sm90_product(writer, fused_.product, fused_.staging, tiles, true);
    render_weight_map(writer);
    if (!fused_.attention.factors) render_tensor_map(writer, "out", fused_.out, kPanel, 16, true);
    const int64_t longest = std::min<int64_t>(fused_.length().max(), tiles.tile_m),
                  key_tiles = blocks_of(longest, 128);
    render_query_block(writer, fused_.attention, static_cast<int>(blocks_of(longest, 16 * key_tiles) * 16),
                       false);
    writer.constant("key_tiles", key_tiles);
    writer.constant("query_panel", fused_.panels[0]);
    writer.constant("key_panel", fused_.panels[1]);
    writer.constant("value_panel", fused_.panels[2]);
    return writer.finish();
  }

 private:
  // One box holds the same 64 rows of each third of the weight.
  void render_weight_map(Writer& writer) const {
    const View& weight = fused_.product.b;
    const Size row = stride_bytes(weight.dtype, weight.layout.axes[1]);
    writer.tensor_map("b",
                      {.base = base_of(weight),
                       .dtype = weight.dtype,
                       .sizes = {weight.layout.size(2), fused_.width(), 3, 1},
                       .strides = {row, row * fused_.width(), stride_bytes(weight.dtype, {})},
                       .box = {panel_width(weight.dtype), kPanel, 3, 1}},
                      false);
    writer.function("Coordinates b_at(int x, int y, Index batch)", {"return {x, y / 3, 0, 0};"});
  }

  Projection fused_;
};

// The queries, keys and values are the tile's strips, so all of them need a buffer. A block with one tile
// keeps them in its ring, which therefore fills shared memory.
MatmulTiles tiles_for(MatmulShape shape, int rows, bool ping_pong) {
  MatmulTiles tiles{{rows, 3 * kPanel, rows > 64 || ping_pong ? 2 : 1, ping_pong}};
  tiles.ring_reuse = ping_pong ? RingReuse::None : RingReuse::Strips;
  shape.batches = shape.m = 1, shape.k_tiles = 1 << 20, shape.tile_operand = true;
  divide_shared_memory(shape, tiles);
  tiles.stores_directly = false;
  return tiles;
}

// Both estimates follow timings of either form on an H100. They are clocks, times the multiprocessors. They
// are sizes, so that a dynamic model can compare them at each call.
Size fused_clocks(const Projection& fused, const MatmulTiles& tiles) {
  constexpr int64_t kStart = 3000, kTail = 1000, kTailRow = 12, kScoresPerClock = 8;
  constexpr int kTwoRows = 13, kLeastKTile = 450, kLeastPingPongKTile = 680;
  const int multiprocessors = fused.product.machine.multiprocessors();
  const Size rounds = ceil_div(fused.tiles(), multiprocessors);
  const int64_t loop = fused.k_tiles() * std::max(tiles.tile_m / 2 * kTwoRows,
                                                  tiles.ping_pong ? kLeastPingPongKTile : kLeastKTile);
  const Size tail = kTail + kTailRow * tiles.tile_m +
                    fused.length() * (tiles.tile_m * fused.heads_each() / kScoresPerClock);
  const Size first = kStart + loop + tail;
  return multiprocessors * (tiles.ping_pong ? first + (rounds - 1) * max(loop, tail) : first);
}

Size separate_clocks(const Projection& fused) {
  constexpr int64_t kTwoStarts = 8000, kRowOfKTile = 8, kRow = 15, kScoresPerClock = 6;
  const Size length = min(fused.length(), kLongest);
  const Size each_row =
      fused.k_tiles() * kRowOfKTile + kRow + floor_div(length * fused.heads_each(), kScoresPerClock);
  return fused.product.machine.multiprocessors() * kTwoStarts + fused.tiles() * length * each_row;
}

}  // namespace

Variants projected_attention(const Product& projection, const Attention& attention,
                             const SymbolValues& sample) {
  const std::optional<Projection> fused = match(projection, attention);
  if (!fused) return {};
  const auto problem = std::make_shared<ProjectedAttention>(*fused);
  const Machine& machine = projection.machine;
  const Size length = fused->length();
  const Condition is_one_wave = at_most(fused->tiles(), machine.multiprocessors());
  Variants variants;
  for (const int rows : {64, 128, kLongest}) {
    for (const bool ping_pong : {false, true}) {
      // Ping-pong hides one tile's attention behind the next one's projection. The longest tiles are too
      // large.
      if (ping_pong && rows == kLongest) continue;
      const MatmulTiles tiles = tiles_for(shape_at(fused->product, fused->staging, sample), rows, ping_pong);
      const Size clocks = fused_clocks(*fused, tiles);
      const Condition when = at_least(length, rows / 2 + 1) & at_most(length, rows) &
                             at_least(fused->tiles(), 1) & (ping_pong ? !is_one_wave : is_one_wave) &
                             at_most(clocks, separate_clocks(*fused));
      const double seconds =
          machine.seconds_of(static_cast<double>(clocks.evaluate(sample)) / machine.multiprocessors());
      variants.push_back(
          {.problem = problem,
           .when = when,
           .sample = sample,
           .candidates = {{formatted("{}{}", rows, ping_pong ? "_pingpong" : ""), seconds, tiles}}});
    }
  }
  return variants;
}

}  // namespace ingot::codegen
