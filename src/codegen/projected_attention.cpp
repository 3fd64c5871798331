// Renders kernels/attention/projected.cuh, in the place of a projection and the attention that reads it, at
// the sizes where that is faster.
#include <algorithm>

#include "codegen/attention.h"
#include "codegen/folded_norm.h"
#include "codegen/matmul_sm90.h"
#include "codegen/tma.h"
#include "codegen/work.h"

namespace ingot::codegen {
namespace {

constexpr int kPanel = 64, kLongest = 256;
constexpr int64_t kWidest = 8192;  // it keeps the estimates below within 64 bits

struct Fusion {
  AttentionProblem attention;
  Product product;  // a matrix for each sequence, whose columns go by panels: q, k and v in some order
  Staging staging;
  std::array<int, 3> panels{};  // of q, k and v
  View out;                     // [sequence, row, heads * head size]
  Rendered projection, attending;
  Condition when;  // the projection has this form

  Size length() const { return attention.queries(); }
  int64_t width() const { return out.layout.size(2).constant(); }
  int64_t heads_each() const { return kPanel / attention.head_size().constant(); }
  int64_t steps() const { return blocks_of(product.a.layout.size(2).constant(), 64); }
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

bool is_plain_self_attention(const AttentionProblem& attention) {
  const Size head = attention.head_size(), width = attention.heads() * head;
  return !attention.op.is_packed() && attention.op.block_size == 0 && !attention.live &&
         attention.queries() == attention.keys() && attention.queries().min() <= kLongest &&
         (head == 32 || head == 64) && attention.value_size() == head && width.is_constant() &&
         divisible(width, kPanel) && width.max() <= kWidest &&
         attention.result.dtype == attention.inputs[0].dtype;
}

bool is_plain_linear(const Product& product) {
  const Size depth = product.a.layout.size(2);
  return !product.patches && !product.gate && !product.transposed_b && product.b.is_weight &&
         product.batches() == 1 && !product.finish.live && !product.finish.moments &&
         product.finish.result.dtype == product.a.dtype && depth.is_constant() && depth.max() <= kWidest;
}

std::optional<Fusion> match(const Product& projection, const AttentionProblem& attention) {
  if (!is_plain_self_attention(attention) || !is_plain_linear(projection)) return std::nullopt;
  const View& projected = projection.finish.result;
  const Size sequences = attention.batches(), length = attention.queries();
  const int64_t width = (attention.heads() * attention.head_size()).constant();
  if (projection.m() != sequences * length || projection.n() != 3 * width) return std::nullopt;

  Fusion fusion{attention, projection, {}, {}, attention.result.regrouped({{0}, {2}, {1, 3}})};
  for (int i = 0; i < std::ssize(attention.inputs); ++i) {
    const std::optional<int> third = i < 3 ? third_of(attention.inputs[i], projected, width) : std::nullopt;
    if (i < 3 ? !third : attention.inputs[i].buffer == projected.buffer) return std::nullopt;
    if (third) fusion.panels[i] = *third;
  }
  // Results replace the queries, so those must not be the keys or values too.
  if (std::count(fusion.panels.begin(), fusion.panels.end(), fusion.panels[0]) > 1) return std::nullopt;
  Finish& finish = fusion.product.finish;
  std::vector<View*> views{&finish.result};
  for (View& operand : finish.operands) views.push_back(&operand);
  for (View* view : views) {
    const std::optional<View> reordered = by_panels(*view, sequences, length, width);
    if (!reordered) return std::nullopt;
    *view = *reordered;
  }
  const auto rows = reshape(projection.a.layout, {sequences, length, projection.a.layout.size(2)});
  if (!rows || !tma_can_describe(projection.a.with(*rows)) || !tma_can_describe(fusion.out))
    return std::nullopt;
  fusion.product.a.layout = *rows;
  fusion.staging = plan_staging(fusion.product, true);
  return fusion;
}

// One box holds the same 64 rows of each third of the weight.
void render_weight_map(Writer& writer, const Fusion& fusion) {
  const View& weight = fusion.product.b;
  const Size row = stride_bytes(weight.layout.axes[1]);
  writer.tensor_map("b",
                    {.base = {weight.buffer, weight.layout.offset * 2},
                     .dtype = weight.dtype,
                     .sizes = {weight.layout.size(2), fusion.width(), 3, 1},
                     .strides = {row, row * fusion.width(), stride_bytes({})},
                     .box = {64, kPanel, 3, 1},
                     .swizzle = 128},
                    false);
  writer.function("Coordinates b_at(int x, int y, Index batch)", {"return {x, y / 3, 0, 0};"});
}

Rendered render(const Fusion& fusion, const MatmulTiles& tiles) {
  Writer writer;
  Entry entry = render_sm90_product(writer, fusion.product, fusion.staging, tiles);
  render_weight_map(writer, fusion);
  render_tensor_map(writer, "out", fusion.out, kPanel, 16, true);
  const int64_t longest = std::min<int64_t>(fusion.length().max(), tiles.tile_m);
  const int64_t key_tiles = blocks_of(longest, 128);
  render_query_block(writer, fusion.attention, static_cast<int>(blocks_of(longest, 16 * key_tiles) * 16),
                     false);
  writer.constant("key_tiles", key_tiles);
  writer.configure(formatted("static constexpr int query_panel = {}, key_panel = {}, value_panel = {};",
                             fusion.panels[0], fusion.panels[1], fusion.panels[2]));
  entry.name = formatted("projected_attention_{}{}", tiles.tile_m, tiles.ping_pong ? "_pingpong" : "");
  entry.header = "attention/projected.cuh";
  entry.body = "projected_attention";
  Rendered rendered = writer.finish(entry);

  for (const Rendered* part : {&fusion.projection, &fusion.attending}) {
    rendered.launch.operations = rendered.launch.operations + part->launch.operations;
    std::copy_if(
        part->accesses.begin(), part->accesses.end(), std::back_inserter(rendered.accesses),
        [&](const Access& access) { return access.view.buffer != fusion.product.finish.result.buffer; });
  }
  rendered.launch.traffic = traffic_of(rendered.accesses);
  return rendered;
}

// Both estimates follow timings of either form on an H100. They are clocks, times its multiprocessors. They
// are sizes, so that a dynamic model can compare them at each call.
Size fused_clocks(const Fusion& fusion, const MatmulTiles& tiles) {
  const Size rounds = ceil_div(fusion.tiles(), kMultiprocessors);
  const int64_t loop = fusion.steps() * std::max(tiles.tile_m * 13 / 2, tiles.ping_pong ? 680 : 450);
  const Size tail = 1000 + 12 * tiles.tile_m + fusion.length() * (tiles.tile_m * fusion.heads_each() / 8);
  constexpr int64_t kStart = 3000;
  const Size first = kStart + loop + tail;
  return kMultiprocessors * (tiles.ping_pong ? first + (rounds - 1) * max(loop, tail) : first);
}

Size separate_clocks(const Fusion& fusion) {
  const Size length = min(fusion.length(), kLongest);
  const Size each_row = fusion.steps() * 8 + 15 + floor_div(length * fusion.heads_each(), 6);
  return int64_t{kMultiprocessors} * 8000 + fusion.tiles() * length * each_row;
}

Variants fused_variants(const std::shared_ptr<const Fusion>& fusion, const SymbolValues& sample) {
  Variants variants;
  const Size length = fusion->length();
  MatmulShape shape = shape_at(fusion->product, fusion->staging, sample);
  shape.m = 1;
  for (const int rows : {64, 128, kLongest}) {
    for (const bool ping_pong : {false, true}) {
      // Ping-pong hides one tile's attention behind the next one's projection. The longest tiles are too
      // large.
      if (ping_pong && rows == kLongest) continue;
      const Condition is_one_wave = at_most(fusion->tiles(), kMultiprocessors);
      const MatmulTiles tiles = attending_tiles(shape, rows, ping_pong);
      const Size clocks = fused_clocks(*fusion, tiles);
      Condition when = at_least(length, rows / 2 + 1) & at_most(length, rows) & at_least(fusion->tiles(), 1);
      when = when & (ping_pong ? !is_one_wave : is_one_wave);
      when = when & fusion->when & at_most(clocks, separate_clocks(*fusion));
      if (when.never()) continue;
      const double seconds = static_cast<double>(clocks.evaluate(sample)) / kMultiprocessors / kClockHertz;
      variants.push_back(
          {when, sample, "", {{"", seconds, [fusion, tiles] { return render(*fusion, tiles); }}}});
    }
  }
  return variants;
}

// A projection has two forms if it applies a norm only to few rows.
Variants fuse_each_form(const Variants& projections, const Variant& attending) {
  Variants variants;
  for (auto first = projections.begin(), end = first; first != projections.end(); first = end) {
    end =
        std::find_if(first, projections.end(), [&](const Variant& x) { return x.product != first->product; });
    std::optional<Fusion> fusion =
        first->product ? match(*first->product, *attending.attention) : std::nullopt;
    if (!fusion) continue;
    const Size rows = first->product->m();
    fusion->when = at_least(rows, first->least) & at_most(rows, std::prev(end)->most);
    fusion->projection = first->candidates.at(0).render();
    fusion->attending = attending.candidates.at(0).render();
    std::ranges::move(fused_variants(std::make_shared<Fusion>(std::move(*fusion)), attending.sample),
                      std::back_inserter(variants));
  }
  return variants;
}

// The steps that read each buffer, and those that write it.
struct Users {
  std::vector<std::vector<size_t>> readers, writers;
};

Users users_in(const Program& program) {
  Users users{{program.buffers.size(), std::vector<size_t>{}},
              {program.buffers.size(), std::vector<size_t>{}}};
  const auto add = [](std::vector<size_t>& steps, size_t step) {
    if (steps.empty() || steps.back() != step) steps.push_back(step);
  };
  for (size_t i = 0; i < program.steps.size(); ++i) {
    for (const Variant& variant : program.steps[i].variants) {
      if (program.steps[i].result.is_weight || variant.when.never()) continue;
      const plan::Launch launch = variant.candidates.at(0).render().launch;
      for (const int buffer : launch.reads) add(users.readers[buffer], i);
      for (const int buffer : launch.writes) add(users.writers[buffer], i);
    }
  }
  for (const int buffer : program.outputs) users.readers[buffer].push_back(program.steps.size());
  return users;
}

}  // namespace

void fuse_projections(Program& program) {
  const auto attention_of = [](const Step& step) { return step.variants.at(0).attention.get(); };
  if (std::none_of(program.steps.begin(), program.steps.end(), attention_of)) return;
  const Users users = users_in(program);
  std::vector<Step> added(program.steps.size());
  for (size_t i = 0; i < program.steps.size(); ++i) {
    Step& attending = program.steps[i];
    const AttentionProblem* attention = attention_of(attending);
    const int buffer = attention != nullptr ? attention->inputs[0].buffer : View::kNoBuffer;
    if (buffer == View::kNoBuffer || users.readers[buffer] != std::vector{i} ||
        users.writers[buffer].size() != 1)
      continue;
    Step& projecting = program.steps[users.writers[buffer][0]];
    Variants variants = fuse_each_form(projecting.variants, attending.variants[0]);
    if (variants.empty()) continue;

    const std::shared_ptr<const Product>& projection = projecting.variants[0].product;
    const std::string summary =
        formatted("projection + attention, {} x {}", attention->inputs[0].layout.shape(),
                  Shape{projection->n(), projection->a.layout.size(2)});
    Step& fused = added[i];
    fused = {std::move(variants), attending.result, attending.layers, summary};
    ir::add_layers(fused.layers, projecting.layers);
    for (const Variant& taken : fused.variants) {
      for (Step* step : {&projecting, &attending}) {
        for (Variant& variant : step->variants) variant.when = variant.when & !taken.when;
      }
    }
  }
  std::vector<Step> steps;
  for (size_t i = 0; i < added.size(); ++i) {
    steps.push_back(std::move(program.steps[i]));
    if (!added[i].variants.empty()) steps.push_back(std::move(added[i]));
  }
  program.steps = std::move(steps);
}

}  // namespace ingot::codegen
