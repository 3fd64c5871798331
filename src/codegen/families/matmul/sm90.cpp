#include "codegen/families/matmul/sm90.h"

#include <algorithm>
#include <bit>

#include "codegen/render/epilogue.h"
#include "codegen/render/tma.h"

namespace ingot::codegen {
namespace {

Family family_of(const Product& product) {
  if (product.prologue)
    return {"matmul/sm90_prologue.cuh", "matmul_with_prologue", true, Grouping::WgmmaMatmul, 120};
  return {product.arithmetic() == Arithmetic::Tf32x3 ? "matmul/sm90_tf32x3.cuh" : "matmul/sm90.cuh", "matmul",
          true, Grouping::WgmmaMatmul, 80};
}

Size k_tiles_of(const Product& product) {
  return ceil_div(product.depth(), panel_width(product.a.dtype)) * product.taps();
}

bool moves_by_tma(const Product& product, const View& view) {
  return is_storage(view.dtype) && is_storage(product.a.dtype) &&
         size_of(view.dtype) == size_of(product.epilogue.result.dtype) && tma_can_describe(view) &&
         divisible(product.n(), row_alignment(view.dtype));
}

Footprint sm90_footprint(const Product& product, const Staging& staging) {
  Footprint footprint = product.footprint();
  footprint.tensor_maps = 2 + (product.gate ? 1 : 0) + (staging.tile ? 1 : 0) + (staging.tma_store ? 1 : 0);
  footprint.integers += 3;  // for hints, and the blocks
  return footprint;
}

void render_patches(Writer& writer, const Product& product, const Patches& patches, int pixels) {
  const View& input = product.a;
  const Layout& layout = input.layout;
  patches.render(writer, input, formatted("group_channels = {}", product.depth()));
  plan::TensorMap map{
      .base = base_of(input), .dtype = input.dtype, .box = {panel_width(input.dtype), pixels}};
  for (int axis = layout.rank() - 1; axis >= 0; --axis) {
    map.sizes.push_back(layout.size(axis));
    if (axis < layout.rank() - 1) map.strides.push_back(stride_bytes(input.dtype, layout.axes[axis]));
  }
  const auto add_side = [&](const ir::Window& window, int i, int64_t taps) {
    map.lower.push_back(static_cast<int>(-window.pad_before[i]));
    map.upper.push_back(static_cast<int>(window.pad_after[i] - (taps - 1) * window.dilation[i]));
    map.traversal.push_back(static_cast<int>(window.stride[i]));
  };
  for (const int i : {1, 0}) add_side(patches.window, i, patches.taps[i]);
  if (patches.depth) add_side(patches.depth->window, 0, patches.depth->taps);
  writer.tensor_map("a", std::move(map), false);
}

void render_layout(Writer& writer, const MatmulBlock& block) {
  constexpr std::array kReuses{"None", "PartialSums", "Strips"};
  const auto field = [](const char* name, auto value) { return plan::Setting{name, formatted("{}", value)}; };
  writer.aggregate(
      "MatmulLayout", "layout",
      {field("tile_m", block.tile_m), field("tile_n", block.tile_n), field("groups", block.groups),
       field("ping_pong", block.ping_pong), field("split_k", block.split_k),
       field("multicast_m", block.multicast_m), field("multicast_n", block.multicast_n),
       field("gated", block.gated), field("splits_floats", block.splits_floats),
       field("stages", block.stages), field("strip_buffers", block.strip_buffers),
       field("column_operands", block.column_operands), field("result_bytes", block.result_bytes),
       field("ring_reuse", formatted("RingReuse::{}", kReuses.at(static_cast<size_t>(block.ring_reuse)))),
       field("unrolls", block.unrolls), field("stores_directly", block.stores_directly),
       field("a_panels", block.a_panels), field("prologue_operands", block.prologue_operands),
       field("prologue_columns", block.prologue_columns)});
}

// Whether a kernel may read it before it waits for the one before.
bool is_ready_early(const Product& product, const View& view) {
  return view.is_settled() && !product.epilogue.result.is_weight;
}

bool are_ready_early(const Product& product, const std::vector<View>& views) {
  return std::ranges::all_of(views, [&](const View& view) { return is_ready_early(product, view); });
}

void render_prologue(Writer& writer, const Product& product, const Prologue& prologue) {
  writer.section("Prologue", [&] {
    writer.alias("Input", stored_type(prologue.input.dtype));
    writer.constant("depth", product.depth().constant());
    writer.flag("loads_early", are_ready_early(product, prologue.columns));
    writer.flag("reports_overflow", prologue.overflow_fault != 0);
  });
  render_columns(writer, "prologue_columns", prologue.columns);
  Names operands;
  for (size_t i = 0; i < prologue.columns.size(); ++i) operands.push_back(formatted("column({})", i));
  operands.insert(operands.begin() + static_cast<int64_t>(prologue.input_operand), "value");
  writer.function("float prologue(float value, const auto& column)",
                  render_expr(writer, prologue.expr, operands, product.a.dtype));
  if (prologue.overflow_fault == 0) return;
  const std::string word = writer.error_word();
  writer.function("void report_prologue_overflow()",
                  {formatted("report_fault({}, {});", word, writer.integer(prologue.overflow_fault))});
}

void configure_main_loop(Writer& writer, const Product& product, bool batches_share_b) {
  writer.flag("convolution", product.patches.has_value());
  writer.flag("transposed_b", product.transposed_b);
  writer.flag("b_is_weight", is_ready_early(product, product.b));
  writer.constant("least_k_tiles", std::max<int64_t>(k_tiles_of(product).min(), 1));
  writer.flag("batches_share_b", batches_share_b);
  // How much of a panel holds anything but zeros. A short row of taps may fill half of one.
  const int64_t bytes = bytes_for(product.a.dtype, product.depth().max());
  writer.constant("panel_bytes", std::min<int64_t>(blocks_of(bytes, 32) * 32, MatmulLayout::row_bytes));
}

void configure_epilogue(Writer& writer, const Product& product, const Staging& staging) {
  writer.alias("Result", stored_type(is_storage(product.epilogue.result.dtype) ? product.epilogue.result.dtype
                                                                               : DType::F16));
  writer.alias("Tile", stored_type(staging.tile ? staging.tile->dtype : DType::F16));
  writer.flag("row_operand", staging.row.has_value());
  writer.flag("columns_are_weights", are_ready_early(product, staging.columns));
  writer.flag("tma_store", staging.tma_store);
  writer.flag("checks_overflow", staging.tma_store && product.epilogue.overflow_fault != 0);
  writer.flag("tile_operand", staging.tile.has_value());
  writer.flag("stores_moments", product.moments.has_value());
  writer.constant("cell_width", product.moments ? product.moments->cell_width : 0);
  writer.flag("has_norm", product.norm.has_value());
  writer.flag("norm_centres_a", product.norm && product.norm->centres_a);
  writer.constant("norm_parts", product.norm ? product.norm->parts.layout.size(0).constant() : 1);
  if (!product.norm) return;
  writer.flag("norm_is_rms", product.norm->is_rms);
  writer.typed("float", "epsilon", literal(product.norm->epsilon, DType::F32));
}

void render_maps(Writer& writer, const Product& product, const Staging& staging, const MatmulLayout& layout,
                 bool keeps_result) {
  const int panel = panel_width(product.a.dtype), a_rows = layout.tile_m / layout.multicast_n;
  if (product.patches) {
    render_patches(writer, product, *product.patches, a_rows);
  } else {
    render_tensor_map(writer, "a", product.prologue ? product.prologue->input : product.a,
                      panel / layout.a_panels, a_rows);
  }
  if (keeps_result) return;
  const int b_rows = layout.gated ? layout.out_n : layout.tile_n / layout.multicast_m;
  render_tensor_map(writer, "b", product.b, panel, product.transposed_b ? panel : b_rows);
  if (product.gate) render_tensor_map(writer, "gate", product.gate->b, panel, b_rows);
  if (staging.tile) render_tensor_map(writer, "tile", *staging.tile, layout.strip_width, 16);
}

}  // namespace

bool stores_by_tma(const Product& product) { return moves_by_tma(product, product.epilogue.result); }

Staging plan_staging(const Product& product, bool keeps_result) {
  const size_t most_columns = product.norm || is_narrow(product.a.dtype) ? 6 : 4;
  const std::vector<View>& operands = product.epilogue.operands;
  Staging staging{.members = Names(operands.size()), .tma_store = keeps_result || stores_by_tma(product)};
  if (product.gate) staging.members[product.gate->operand] = "gate";
  if (product.norm)
    staging.members[product.norm->mean_operand] = "mean",
    staging.members[product.norm->scale_operand] = "scale";
  for (size_t i = 0; i < operands.size() && staging.columns.size() < most_columns; ++i) {
    const View& view = operands[i];
    if (!staging.members[i].empty() || !is_column_operand(view)) continue;
    staging.members[i] = formatted("columns[{}]", staging.columns.size());
    staging.columns.push_back(view.regrouped({{2}}));
  }
  for (size_t i = 0; i < operands.size() && is_narrow(product.a.dtype) && !staging.row; ++i) {
    if (staging.members[i].empty() && operands[i].dtype == DType::F32 && !varies_along(operands[i].layout, 2))
      staging.members[i] = "row", staging.row = operands[i].regrouped({{0}, {1}});
  }
  for (size_t i = 0; i < operands.size() && staging.tma_store && !keeps_result && !staging.tile; ++i) {
    if (staging.members[i].empty() && moves_by_tma(product, operands[i]))
      staging.members[i] = "tile", staging.tile = operands[i];
  }
  return staging;
}

MatmulShape shape_at(const Product& product, const Staging& staging, const SymbolValues& at) {
  const Size k_tiles = k_tiles_of(product);
  return {.machine = product.machine,
          .dtype = product.a.dtype,
          .result_bytes = staging.tma_store ? size_of(product.epilogue.result.dtype)
                                            : std::max(size_of(product.a.dtype), 2),
          .batches = product.batches().evaluate(at),
          .m = product.m().evaluate(at),
          .n = product.n().evaluate(at) * (product.gate ? 2 : 1),
          .k_tiles = k_tiles.evaluate(at),
          .least_k_tiles = k_tiles.min(),
          .convolution = product.patches.has_value(),
          .transposed_b = product.transposed_b,
          .tma_store = staging.tma_store,
          .tile_operand = staging.tile.has_value(),
          .gated = product.gate.has_value(),
          .column_operands = static_cast<int>(staging.columns.size()),
          .epilogue_cost = instructions_in(product.epilogue.expr) + (product.moments ? 4 : 0),
          .normed = product.norm.has_value(),
          .prologue_cost = product.prologue ? product.prologue->instructions() : 0,
          .prologue_operands = product.prologue ? static_cast<int>(product.prologue->columns.size()) : 0,
          .a_panels = product.prologue && !is_half(product.prologue->input.dtype) ? 2 : 1};
}

Resources sm90_resources(const Product& product, const MatmulTiles& tiles) {
  const MatmulLayout layout{tiles};
  const Size units = product.batches() * ceil_div(product.m(), int64_t{layout.tile_m} * layout.multicast_m) *
                     ceil_div(product.n(), layout.out_n * layout.multicast_n);
  const Size clusters =
      layout.has_one_tile
          ? units
          : min(units, std::max(product.machine.multiprocessors() * tiles.resident / layout.cluster, 1));
  return {clusters * layout.cluster, layout.threads, layout.bytes, layout.cluster, tiles.resident};
}

bool can_reverse_product(const Product& product) {
  return outgrows_l2(max(ingot::product(product.a.layout.shape()), product.rows() * product.n()));
}

void render_sm90_product(Writer& writer, const Product& product, const Staging& staging,
                         const MatmulTiles& tiles, bool keeps_result) {
  const Epilogue& epilogue = product.epilogue;
  const MatmulLayout layout{tiles};
  if (!layout.splits_floats && !product.prologue)
    writer.round_mapped_floats();  // or wgmma would truncate them
  writer.alias("Element", stored_type(product.a.dtype));
  render_layout(writer, tiles);
  writer.section("MainLoop", [&] { configure_main_loop(writer, product, keeps_result); });
  writer.section("Epilogue", [&] { configure_epilogue(writer, product, staging); });

  render_maps(writer, product, staging, layout, keeps_result);
  const int lanes = staging.tma_store || is_vector(epilogue.result.layout, 2, 2) ? 2 : 1;
  const Names coordinates{"batch", "row", "column"};
  if (staging.tma_store && epilogue.overflow_fault != 0) writer.overflow_function(epilogue.overflow_fault);
  if (!staging.tma_store) {
    writer.write_function(epilogue.result, coordinates, lanes, epilogue.overflow_fault);
  } else if (layout.stores_directly) {
    writer.address_functions("out", epilogue.result, coordinates, true);
  } else if (!keeps_result) {
    render_tensor_map(writer, "out", epilogue.result, layout.strip_width, 16, true);
  }
  const Size blocks = sm90_resources(product, tiles).blocks;
  writer.size_function("blocks", blocks);  // a grouped launch may have more
  // Beside few blocks, the next kernel is resident early and fetches for itself.
  writer.prefetch_functions(blocks.max() > product.machine.multiprocessors() / 2);
  writer.direction_function();
  if (product.moments)
    writer.write_function(product.moments->view, {"i", "row", "j"}, product.moments->cell_width > 0 ? 1 : 2);
  if (product.norm) {
    writer.load_function("moments", product.norm->parts, {"part", "row", "field"}, 2);
    writer.function("Index first_row_of(Index batch)", {keeps_result ? "return batch * m();" : "return 0;"});
  }

  writer.lanes(lanes);
  writer.size_function("batches", product.batches());
  writer.size_function("m", product.m());
  writer.live_function(product.m());
  writer.size_function("n", product.n());
  writer.size_function("k_tiles", k_tiles_of(product));
  if (product.prologue) render_prologue(writer, product, *product.prologue);
  if (staging.row) writer.load_function("row", *staging.row, {"batch", "row"}, 1);
  render_columns(writer, "columns", staging.columns);
  render_expression(writer, epilogue, coordinates, lanes, &staging.members);
}

Sm90Matmul::Sm90Matmul(const Product& of, Staging staged)
    : Matmul(family_of(of), of, sm90_footprint(of, staged)), staging(std::move(staged)) {}

void Sm90Matmul::add_candidates(Variant& variant) const {
  const MatmulShape shape = shape_at(product, staging, variant.sample);
  variant.key = to_string(shape);
  variant.candidates.clear();
  const bool is_static = product.rows().is_constant() && (product.n() * product.depth()).is_constant();
  for (MatmulTiles tiles : matmul_candidates(shape)) {
    // The ranges of a dynamic model share their kernels, whatever their waves, and are many to compile.
    tiles.stores_directly = tiles.stores_directly && (is_static || tiles.split_k > 1);
    const MatmulLayout layout{tiles};
    tiles.unrolls =
        is_static && layout.has_one_tile && layout.sums <= 64 && !layout.splits_floats && !product.prologue;
    variant.candidates.push_back({to_string(tiles), estimate_seconds(shape, tiles), tiles});
  }
  variant.sort_candidates();
}

Variants Sm90Matmul::split(const Cuts& cuts) const {
  Variants variants = product.split_by_rows(cuts);
  for (Variant& variant : variants) {
    variant.problem = shared_from_this();
    variant.is_exact = variant.sample == cuts.example;
    // Noise would make rows seem far from zero.
    if (product.norm)
      variant.contents = {
          {product.norm->parts, [](int64_t i) { return i % 2 * std::bit_cast<int32_t>(1.0F); }}};
    add_candidates(variant);
  }
  return variants;
}

Resources Sm90Matmul::resources(const Candidate& candidate) const {
  return sm90_resources(product, candidate.as<MatmulTiles>());
}

Rendered Sm90Matmul::render(const Candidate& candidate, const Hints& hints) const {
  Writer writer(*this, candidate, hints);
  render_sm90_product(writer, product, staging, candidate.as<MatmulTiles>());
  return writer.finish();
}

}  // namespace ingot::codegen
