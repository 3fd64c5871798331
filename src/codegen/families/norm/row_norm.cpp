#include "codegen/families/norm/row_norm.h"

#include <algorithm>

#include "codegen/families/map/map.h"
#include "codegen/families/norm/group_norm.h"
#include "codegen/families/reduce/reduce.h"
#include "codegen/render/epilogue.h"
#include "codegen/steps/ranges.h"

namespace ingot::codegen {
namespace {

constexpr Family kRowNorm{"norm/row_norm.cuh", "normalize", false, Grouping::Light, 96};
constexpr std::array kNormKinds{"Standard", "Rms", "Softmax", "LogSoftmax"},
    kNormNames{"norm", "rms_norm", "softmax", "log_softmax"};

// A thread holds its operands too, and many of those would leave room for few threads.
int vectors_each(const NormOfRows& norm, bool is_spread) {
  constexpr size_t kFewOperands = 3;
  return is_spread || norm.epilogue.operands.size() > kFewOperands ? 2 : 4;
}

Footprint footprint_of(const NormOfRows& norm) {
  Footprint footprint = Footprint().read(norm.input).count(norm.epilogue.live).finish(norm.epilogue);
  if (const std::optional<Narrowed>& narrowed = norm.narrowed) {
    std::erase_if(footprint.accesses,
                  [&](const Access& access) { return access.is_written && narrowed->is_only_copy; });
    footprint.finish(narrowed->rounding);
    if (narrowed->scales) footprint.finish(*narrowed->scales);
  }
  return norm.kept ? footprint.write(*norm.kept) : footprint;
}

}  // namespace

RowNorm::RowNorm(const NormOfRows& norm, bool has_few_rows)
    : Problem(kRowNorm,
              norm.value == Value::Sum     ? "sum_norm"
              : norm.value == Value::Input ? "round_rows"
                                           : kNormNames.at(static_cast<size_t>(norm.op.kind)),
              footprint_of(norm)),
      NormOfRows(norm),
      has_few_rows_(has_few_rows),
      lanes_(widest_lanes({epilogue.result, kept.value_or(epilogue.result),
                           narrowed ? narrowed->rounding.result : epilogue.result},
                          input.layout.size(1))),
      vectors_(std::max<int64_t>(input.layout.size(1).max() / lanes_, 1)),
      team_(power_of_two(blocks_of(vectors_, vectors_each(norm, has_few_rows && vectors_ > 96)), 512)) {}

Variants RowNorm::split(const Cuts& cuts) const {
  constexpr int64_t kFewNormRows = 1024;
  const Size rows = input.layout.size(0);
  Variants variants = split_range(rows, {{kFewNormRows}, {}, cuts.least, cuts.most}, {rows});
  for (Variant& variant : variants) {
    variant.problem = std::make_shared<RowNorm>(static_cast<const NormOfRows&>(*this),
                                                rows.evaluate(variant.sample) <= kFewNormRows);
    variant.candidates = {{}};
  }
  return variants;
}

Resources RowNorm::resources(const Candidate& /*candidate*/) const {
  const int threads = std::max(team_, has_few_rows_ ? 32 : 128);
  return {ceil_div(input.layout.size(0), threads / team_), threads, team_ > 32 ? threads / 32 * 8 : 0};
}

bool RowNorm::can_reverse() const { return !has_few_rows_ && outgrows_l2(product(input.layout.shape())); }

Rendered RowNorm::render(const Candidate& candidate, const Hints& hints) const {
  Writer writer(*this, candidate, hints);
  const std::string number = computed_type(input.dtype);
  const int64_t held = blocks_of(vectors_, team_);
  writer.alias("Number", number);
  writer.typed("Norm", "kind",
               formatted("Norm::{}", value == Value::Sum      ? "Sum"
                                     : value == Value::Factor ? "RmsFactor"
                                     : value == Value::Input  ? "None"
                                                              : kNormKinds.at(static_cast<size_t>(op.kind))));
  writer.typed(number, "epsilon", literal(op.epsilon, input.dtype));
  writer.constant("team", team_);
  writer.constant("held", held <= 4 ? held : 0);
  writer.flag("quick", is_storage(epilogue.result.dtype) && input.dtype != DType::F64);
  writer.direction_function();
  render_rows(writer, input, lanes_);
  writer.live_function(input.layout.size(0));
  render_expression(writer, epilogue, {"row", "at"}, lanes_);
  const bool stores_wide = !narrowed || !narrowed->is_only_copy;
  writer.flag("stores_wide", stores_wide);
  writer.flag("narrows", narrowed.has_value());
  if (stores_wide) writer.write_function(epilogue.result, {"row", "at"}, lanes_, epilogue.overflow_fault);
  if (narrowed) render_narrowed(writer);
  if (kept) writer.write_function(*kept, {"row", "at"}, lanes_, 0, "keep");
  return writer.finish();
}

void RowNorm::render_narrowed(Writer& writer) const {
  const auto& [rounding, scales, is_only_copy] = narrowed.value();
  Names staged(rounding.operands.size());
  if (scales) staged[0] = "lane[0]";
  writer.alias("Wide", stored_type(epilogue.result.dtype));
  render_expression(writer, rounding, {"row", "at"}, lanes_, &staged, "narrow_");
  writer.write_function(rounding.result, {"row", "at"}, lanes_, 0, "write_narrow");
  if (!scales) return;
  writer.function("float scale_for(float peak)", render_expr(writer, scales->expr, {"peak"}, DType::F32));
  writer.write_function(scales->result, {"row"}, 1, 0, "write_scale");
}

std::optional<View> inline_across_lanes(const NormOfRows& norm) {
  const Size length = norm.input.layout.size(1);
  if (norm.op.kind != ir::op::Normalize::Kind::Rms || norm.value == NormOfRows::Value::Sum || norm.kept ||
      norm.narrowed || !length.is_constant() || length != 8 * power_of_two(length.max() / 8, 32) ||
      !has_tiled_kernels(norm.input.dtype))
    return std::nullopt;
  const auto value = [=](Writer& writer, int lanes) {
    return Names{
        formatted("const Index row = i / {0}, column = i % {0};", length),
        formatted("const auto own = widen_lanes({});", writer.load(norm.input, {"row", "column"}, lanes)),
        "float sum = 0;",
        "for (const float value : own.lane) sum += value * value;",
        formatted("sum = combine_threads<Sum<float>, {}>(sum);", length.max() / lanes),
        formatted("const float factor = rsqrt(sum / {} + {});", length, literal(norm.op.epsilon, DType::F32)),
        formatted("return each_lane<{}>([&](int j) {{ return {}; }});", lanes,
                  norm.value == NormOfRows::Value::Factor ? "factor" : "own.lane[j] * factor")};
  };
  Footprint inputs = footprint_of(norm);
  std::erase_if(inputs.accesses, [](const Access& access) { return access.is_written; });
  return inline_elements(inputs, {inputs, length, value}, norm.epilogue);
}

Variants lower_op(const ir::op::Normalize& op, const NodeContext& context) {
  if (Variants grouped = lower_group_norm(op, context); !grouped.empty()) return grouped;
  const auto groups = rows_and_length(context.node->rank(), op.axes);
  return only<RowNorm>(
      NormOfRows{op, context.inputs[0].regrouped(groups), context.epilogue.regrouped(groups)});
}

}  // namespace ingot::codegen
