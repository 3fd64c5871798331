#include "codegen/families/matmul/streamed.h"

#include <algorithm>

#include "codegen/render/epilogue.h"
#include "codegen/render/tma.h"
#include "codegen/steps/ranges.h"
#include "matmul/streamed_layout.h"

namespace ingot::codegen {
namespace {

constexpr int kSwizzled = 64;  // of k: one span of the swizzle
constexpr std::array kStreamedRows{1, 4, 8, kFewRows};

struct Streaming {
  StreamedLayout layout;
  int groups;     // of a block
  int in_flight;  // stages
  bool splits_rows;
};

Footprint streamed_footprint(Product product, const std::optional<InputNorm>& input) {
  if (!input) return product.footprint();
  const NormOfRows& norm = input->norm;
  product.a = norm.input;
  Footprint footprint = product.footprint().evaluate(norm.epilogue.expr).read(norm.epilogue.operands);
  if (input->is_stored) footprint.write(norm.epilogue.result);
  return norm.kept ? footprint.write(*norm.kept) : footprint;
}

// As [lines of k, columns, 128 bytes], so that one box is a stage.
void render_weights(Writer& writer, const std::string& name, const View& wide,
                    const std::optional<Packed>& packed, const StreamedLayout& layout) {
  const View matrix = packed ? packed->elements : wide.regrouped({{1}, {2}});
  const int line = 128 / size_of(matrix.dtype);
  writer.tensor_map(name,
                    {.base = base_of(matrix),
                     .dtype = matrix.dtype,
                     .sizes = {line, matrix.layout.size(0), floor_div(matrix.layout.size(1), line), 1},
                     .strides = {stride_bytes(matrix.dtype, matrix.layout.axes[0]), 128, 16},
                     .box = {line, layout.width, StreamedLayout::warps, 1}},
                    false);
  if (!packed) return;
  const View& scales = packed->scales;
  writer.tensor_map(name + "_scales",
                    {.base = base_of(scales),
                     .dtype = scales.dtype,
                     .sizes = {scales.layout.size(1), scales.layout.size(0), 1, 1},
                     .strides = {stride_bytes(scales.dtype, scales.layout.axes[0]), 16, 16},
                     .box = {layout.scales * 4 / size_of(scales.dtype), layout.width, 1, 1},
                     .swizzle = 0},
                    false);
}

bool can_unpack(const Packed& packed) {
  return tma_can_describe(packed.elements) && tma_can_describe(packed.scales) &&
         divisible(bytes_for(packed.elements.dtype, packed.elements.layout.size(1)), 128);
}

class Streamed : public Problem {
 public:
  Streamed(const Product& product, bool evicts, const std::optional<InputNorm>& norm)
      : Problem({"matmul/streamed.cuh", "streamed_matmul", true}, "streamed",
                streamed_footprint(product, norm)),
        product_(product),
        evicts_(evicts),
        norm_(norm) {}

  Variants split(const Cuts& cuts) const override {
    Variants variants =
        split_range(product_.m(), {{kStreamedRows.begin(), kStreamedRows.end()}, {}, cuts.least, cuts.most},
                    product_.sizes());
    for (Variant& variant : variants) {
      const int64_t most = std::min(variant.most, product_.m().max());
      const int rows = *std::ranges::lower_bound(kStreamedRows, std::min<int64_t>(most, kFewRows));
      variant.problem = shared_from_this();
      variant.key =
          formatted("streamed {} {}-bit {}x{}x{}{}{}", product_.b.dtype, bits(), most > rows ? most : rows,
                    product_.n(), product_.depth(), product_.gate ? " gated" : "", norm_ ? " norm" : "");
      variant.candidates = {{formatted("{}{}", rows, most > rows ? "_each" : ""), estimate(),
                             streaming_for(rows, most > rows)}};
    }
    return variants;
  }

  Resources resources(const Candidate& candidate) const override {
    const auto& [layout, groups, in_flight, splits_rows] = candidate.as<Streaming>();
    return {ceil_div(product_.n(), groups * layout.width) *
                (splits_rows ? ceil_div(product_.m(), layout.rows) : 1),
            (StreamedLayout::warps + 1) * 32, layout.bytes};
  }

  Rendered render(const Candidate& candidate, const Hints& hints) const override {
    const auto& [layout, groups, in_flight, splits_rows] = candidate.as<Streaming>();
    const Names coordinates{"batch", "row", "column"};
    const auto field = [](const char* key, auto value) { return plan::Setting{key, formatted("{}", value)}; };
    Writer writer(*this, candidate, hints);
    writer.alias("Half", stored_type(product_.b.dtype));
    writer.aggregate(
        "StreamedLayout", "layout",
        {field("rows", layout.rows), field("width", layout.width), field("round", layout.round),
         field("span", layout.span), field("stages", layout.stages), field("gated", layout.gated),
         field("bits", layout.bits), field("scales", layout.scales)});
    writer.constant("n", product_.n().constant()), writer.constant("k", product_.depth().constant());
    writer.constant("groups", groups), writer.constant("in_flight", in_flight);
    writer.flag("splits_rows", splits_rows);
    writer.flag("evicts", evicts_ && !splits_rows);
    if (const std::optional<Packed>& packed = product_.packed) {
      writer.alias("Packed", stored_type(packed->elements.dtype));
      writer.alias("Scale", stored_type(packed->scales.dtype));
      writer.constant("group", packed->group);
    }
    writer.flag("has_norm", norm_.has_value());
    render_weights(writer, "weights", product_.b, product_.packed, layout);
    if (product_.gate) render_weights(writer, "gates", product_.gate->b, product_.gate->packed, layout);
    writer.size_function("m", product_.m());
    writer.load_function("a", norm_ ? norm_->norm.input.regrouped({{}, {0}, {1}}) : product_.a, coordinates,
                         8);
    if (norm_) render_norm(writer);
    const Names staged = render_staged(writer, coordinates);
    render_expression(writer, product_.epilogue, coordinates, 1, &staged);
    writer.write_function(product_.epilogue.result, coordinates, 1, product_.epilogue.overflow_fault);
    return writer.finish();
  }

 private:
  int bits() const { return product_.packed ? product_.packed->bits() : 16; }

  // Two such blocks share a multiprocessor, so the next kernel can fill its ring meanwhile.
  Streaming streaming_for(int rows, bool splits_rows) const {
    constexpr int kRingBytes = 96 << 10;
    // In flight. A long stream needs memory's whole rate, and a short one had better keep its queues short.
    constexpr int kLongFlight = 48 << 10, kShortFlight = 32 << 10;
    constexpr int kSpanElements = 16 << 10, kFewestStages = 3;
    const int chunk = StreamedLayout{{.bits = bits()}}.chunk;
    const bool gated = product_.gate.has_value();
    const int64_t columns = blocks_of(product_.n().constant(), product_.machine.multiprocessors());
    const auto groups = static_cast<int>(blocks_of(columns, gated ? 8 : 16));
    const auto chunks = static_cast<int>(blocks_of(product_.depth().constant(), chunk));
    StreamedShape shape{
        .rows = rows,
        .width = static_cast<int>(blocks_of(columns, groups)),
        .round = std::min({groups, 4, kFewRows / rows}),
        .span = norm_ ? chunks * chunk : std::clamp(kSpanElements / rows, chunk, chunks * chunk),
        .gated = gated,
        .bits = bits()};
    if (product_.packed)
      shape.scales = std::max(
          static_cast<int>(product_.packed->group == product_.depth() ? 0 : chunk / product_.packed->group),
          4);
    const int stage_bytes = StreamedLayout{shape}.stage_bytes;
    shape.stages = std::min(groups * chunks, kRingBytes / stage_bytes);
    while (product_.packed && shape.stages > kFewestStages &&
           StreamedLayout{shape}.bytes > product_.machine.shared_bytes_for(2))
      --shape.stages;
    const int flight = groups * chunks * stage_bytes > 2 * kRingBytes ? kLongFlight : kShortFlight;
    return {{shape}, groups, std::min(flight / stage_bytes, shape.stages), splits_rows};
  }

  double estimate() const {
    constexpr double kLaunch = 3500, kMemoryRate = 1750;  // clocks, and bytes in one
    const int64_t bytes = (product_.n() * product_.depth()).constant() * bits() / 8;
    return product_.machine.seconds_of(kLaunch +
                                       static_cast<double>(bytes) * (product_.gate ? 2 : 1) / kMemoryRate);
  }

  // Gives each operand's member of `Staged`, if it has one.
  Names render_staged(Writer& writer, const Names& coordinates) const {
    const std::vector<View>& operands = product_.epilogue.operands;
    Names staged(operands.size()), members, loads;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (!operands[i].is_weight || operands[i].is_iota()) continue;
      staged[i] = formatted("x{}", i);
      members.push_back(formatted("{} x{}; ", computed_type(operands[i].dtype), i));
      loads.push_back(formatted("widen({}.lane[0])", writer.load(operands[i], coordinates, 1)));
    }
    if (product_.gate) staged[product_.gate->operand] = "gate";
    writer.member(formatted("struct Staged {{ {}float gate = 0; }};", join(members, "")));
    writer.function(formatted("Staged stage({})", parameters(coordinates)),
                    {formatted("return {{{}}};", join(loads, ", "))});
    return staged;
  }

  void render_norm(Writer& writer) const {
    const NormOfRows& norm = norm_->norm;
    const Names coordinates{"row", "column"};
    writer.flag("is_centred", norm.op.kind == ir::op::Normalize::Kind::Standard);
    writer.typed("float", "epsilon", literal(norm.op.epsilon, DType::F32));
    render_expression(writer, norm.epilogue, coordinates, 8, nullptr, "norm_");
    Names statements;
    if (norm.kept) {
      writer.write_function(*norm.kept, coordinates, 8, 0, "write_input");
      statements.emplace_back("write_input(row, column, inputs);");
    }
    if (norm_->is_stored) {
      writer.write_function(norm.epilogue.result, coordinates, 8, 0, "write_normalized");
      statements.emplace_back("write_normalized(row, column, results);");
    }
    if (norm.epilogue.overflow_fault != 0) {
      const std::string word = writer.error_word();
      statements.push_back(formatted("if (overflows_f16(results)) report_fault({}, {});", word,
                                     writer.integer(norm.epilogue.overflow_fault)));
    }
    writer.function(
        "void keep(Index row, Index column, const Vec<float, 8>& inputs, const Vec<float, 8>& results)",
        statements);
  }

  Product product_;
  bool evicts_;
  std::optional<InputNorm> norm_;
};

}  // namespace

bool can_stream(const Product& product) {
  Product ungated = product;
  ungated.gate.reset();
  const auto form = [](const std::optional<Packed>& packed) {
    return packed && can_unpack(*packed)
               ? std::tuple(packed->elements.dtype, packed->scales.dtype, packed->group)
               : std::tuple(DType::F16, DType::F16, int64_t{packed ? -1 : 0});
  };
  return product.machine.has_wgmma_for(product.a.dtype) && ungated.is_plain_layer() && product.n() != 0 &&
         product.depth() != 0 &&
         (product.packed ? can_unpack(*product.packed) : divisible(product.depth(), kSwizzled)) &&
         (!product.gate ||
          (product.gate->b.is_settled() && form(product.gate->packed) == form(product.packed)));
}

int most_normalized_rows(const NormOfRows& norm) {
  constexpr int64_t kHeldBytes = 64 << 10;  // in a block's registers
  // Scales and shifts are loaded once, before the kernel waits.
  const auto is_by_column = [](const View& view) { return view.is_weight && !varies_along(view.layout, 0); };
  const auto is_whole_vectors = [](const View& view) { return is_vector(view.layout, 1, 8); };
  if (norm.op.kind > ir::op::Normalize::Kind::Rms || norm.value != NormOfRows::Value::Normalized ||
      norm.epilogue.live || norm.narrowed || !has_tiled_kernels(norm.input.dtype) ||
      !std::ranges::all_of(norm.epilogue.operands, is_by_column) || !is_whole_vectors(norm.epilogue.result) ||
      (norm.kept && !is_whole_vectors(*norm.kept)))
    return 0;
  const int64_t row_bytes = bytes_for(norm.input.dtype, round_up(norm.input.layout.size(1), 2048).max());
  int most = 0;
  for (const int rows : kStreamedRows) most = rows * row_bytes <= kHeldBytes ? rows : most;
  return most;
}

std::shared_ptr<const Problem> streamed_of(const Product& product, bool evicts,
                                           const std::optional<InputNorm>& norm) {
  return std::make_shared<Streamed>(product, evicts, norm);
}

}  // namespace ingot::codegen
