// Pointwise work that alone reads the sums of its own rows, or an RMS norm of them, runs in the kernel that
// finds those statistics. That covers L2 normalisation, and a rotary embedding after a norm of each head:
// there the work reads other elements of the row too, and the kernel normalises each of them where it is
// read.
#include <algorithm>

#include "codegen/families/map/map.h"
#include "codegen/families/norm/row_norm.h"
#include "codegen/families/reduce/reduce.h"
#include "codegen/fuse/fuse.h"

namespace ingot::codegen {
namespace {

using ir::Fn;

constexpr int64_t kLongestFusedRow = 8192;  // longer ones do not stay in registers

class StatisticReader {
 public:
  // `source` has the statistic as its value, and the epilogue of the step that the work reads.
  explicit StatisticReader(NormOfRows source) : source_(std::move(source)), fused_(source_) {
    fused_.epilogue = {.value = DType::F32};
    statistic_ = fused_.epilogue.expr.operand(0, DType::F32);
  }

  std::optional<NormOfRows> fuse(const Epilogue& work) {
    std::vector<int> operands;
    for (const View& operand : work.operands) {
      const std::optional<View> rows = as_rows(operand);
      if (!rows) return std::nullopt;
      const bool is_source = rows->buffer == source_.epilogue.result.buffer;
      const std::optional<int> value = is_source ? recompute(rows->layout) : read(*rows);
      if (!value) return std::nullopt;
      operands.push_back(*value);
    }
    const std::optional<View> result = as_rows(work.result);
    Epilogue& end = fused_.epilogue;
    // Its value must be its last instruction.
    end.expr.apply(Fn::Cast, work.result.dtype, {end.expr.append(work.expr, operands)});
    if (!result) return std::nullopt;
    end.result = *result, end.overflow_fault = work.overflow_fault;
    return fused_;
  }

 private:
  std::optional<View> as_rows(const View& view) const {
    const std::optional<Layout> layout = reshape(view.layout, source_.input.layout.shape());
    return layout ? std::optional(view.with(*layout)) : std::nullopt;
  }

  int read(const View& view) {
    std::vector<View>& operands = fused_.epilogue.operands;
    const auto place = std::ranges::find(operands, view) - operands.begin();
    if (place == std::ssize(operands)) operands.push_back(view);
    return fused_.epilogue.expr.operand(static_cast<int>(place) + 1, view.dtype);
  }

  // The source's result at these places, if they lie in the row of the statistic.
  std::optional<int> recompute(const Layout& places) {
    const Layout& stored = source_.epilogue.result.layout;
    ir::Expr& expr = fused_.epilogue.expr;
    const Size first = places.offset - stored.offset;
    if (places.axes[0] != stored.axes[0] || !stays_in_row(first, places.axes[1])) return std::nullopt;
    std::vector<int> operands{statistic_};
    if (source_.value == NormOfRows::Value::Factor) {
      std::vector<View> views = source_.epilogue.operands;
      views.insert(views.begin(), source_.input);
      operands.clear();
      for (View& view : views) {
        if (view.layout.axes[1].size() != 1) return std::nullopt;
        const Size stride = view.layout.axes[1][0].stride;
        view.layout.offset = view.layout.offset + first * stride;
        view.layout.axes[1] = transformed(places.axes[1], [&](const Mode& mode) {
          return Mode{mode.size, mode.stride * stride};
        });
        operands.push_back(read(view.regrouped({{0}, {1}})));
      }
      operands[0] = expr.apply(Fn::Mul, DType::F32, {operands[0], statistic_});
    }
    const int value = expr.append(source_.epilogue.expr, operands);
    return expr.apply(Fn::Cast, source_.epilogue.result.dtype, {value});
  }

  bool stays_in_row(const Size& first, const Axis& modes) const {
    const Axis& row = source_.epilogue.result.layout.axes[1];
    Size lowest = first, highest = first;
    for (const Mode& mode : modes) {
      Size& end = mode.stride.max() <= 0 ? lowest : highest;
      end = end + (mode.size - 1) * mode.stride;
    }
    if (row.empty()) return lowest == 0 && highest == 0;
    return row.size() == 1 && row[0].stride == 1 && lowest.min() >= 0 && (row[0].size - highest).min() > 0;
  }

  const NormOfRows source_;
  NormOfRows fused_;
  int statistic_ = 0;
};

// A sum's result has rows of one element.
std::optional<NormOfRows> statistic_of(const Step& step) {
  if (const auto* norm = step.as<RowNorm>()) {
    if (norm->op.kind != ir::op::Normalize::Kind::Rms || norm->value != NormOfRows::Value::Normalized ||
        step.variants[0].least > 0)
      return std::nullopt;
    return NormOfRows{norm->op, norm->input, norm->epilogue, NormOfRows::Value::Factor};
  }
  const auto* sum = step.as<RowReduce>();
  if (sum == nullptr || sum->kind != ir::Reduction::Sum || sum->totals || !sum->epilogue.operands.empty() ||
      lies_across(sum->input))
    return std::nullopt;
  return NormOfRows{{}, sum->input, sum->epilogue.regrouped({{0}, {}}), NormOfRows::Value::Sum};
}

// A reader may also reach the buffer through an inlined operand, which cannot be recomputed.
bool reads_directly(const Inlinable& work, int buffer) {
  return std::ranges::none_of(work.epilogue.operands, [&](const View& view) {
    return view.inlined && view.inlined->inputs.buffers(false).contains(buffer);
  });
}

}  // namespace

void fuse_row_statistics(Program& program) {
  const Uses uses(program);
  for (Step& step : program.steps) {
    const std::optional<NormOfRows> source = step.prepares() ? std::nullopt : statistic_of(step);
    const int buffer = step.result.buffer;
    if (!source || uses.is_output[buffer] || uses.readers[buffer].size() != 1 ||
        uses.writers[buffer].size() != 1)
      continue;
    const Size length = source->input.layout.size(1);
    Step& reader = program.steps[uses.readers[buffer][0]];
    const auto* work = reader.as<Inlinable>();
    if (work == nullptr || work->elements.value || work->epilogue.live || source->epilogue.live ||
        source->epilogue.overflow_fault != 0 || !has_tiled_kernels(source->input.dtype) || length.min() < 1 ||
        length.max() > kLongestFusedRow || !reads_directly(*work, buffer) ||
        product(work->epilogue.result.layout.shape()) != product(source->input.layout.shape()))
      continue;
    const std::optional<NormOfRows> fused = StatisticReader(*source).fuse(work->epilogue);
    if (!fused) continue;
    reader.variants[0].problem = std::make_shared<RowNorm>(*fused);
    reader.summary = step.summary.substr(0, step.summary.find(',')) + " + " + reader.summary;
    ir::add_layers(step.layers, reader.layers);
    reader.layers = step.layers;
    step.variants.clear();
  }
}

}  // namespace ingot::codegen
