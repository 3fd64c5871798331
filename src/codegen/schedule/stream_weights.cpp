// With up to 16 rows, a linear layer only streams its weights, and tiles of 64 rows would slow that. Such
// sizes get a kernel of their own. On Hopper it also computes the gate, and a norm that it is the first to
// read.
//
// Small layers keep their tiles, which can share a launch and prefetch for the next. But a model with state
// goes a step at a time through one long chain of such layers, and so streams them all.
//
// So does a layer with narrow weights, for up to 64 rows. Only more rows need the step that widens them.
#include "codegen/families/matmul/dequantize.h"
#include "codegen/families/matmul/streamed.h"
#include "codegen/schedule/schedule.h"

namespace ingot::codegen {
namespace {

bool is_large(const Product& product) {
  constexpr int64_t kLeastBytes = 8 << 20;
  return bytes_for(product.b.dtype, product.n() * product.depth()).min() >= kLeastBytes;
}

// If so, they are still there in the next run.
bool weights_fit_l2(const Program& program, const Uses& uses) {
  constexpr int64_t kMostBytes = 40 << 20;
  const auto runs = [&](size_t step) { return !program.steps[step].prepares(); };
  int64_t bytes = 0;
  for (size_t i = 0; i < program.buffers.size(); ++i) {
    const Buffer& buffer = program.buffers[i];
    if ((buffer.is_weight || buffer.is_parameter) && std::ranges::any_of(uses.readers[i], runs))
      bytes += buffer.bytes;
  }
  return bytes <= kMostBytes;
}

// Gives the step another problem for the fewest rows that its last variant has, up to `most`.
void take_rows(Step& step, std::shared_ptr<const Problem> problem, int64_t most, const Size& rows) {
  Variant& rest = step.variants.back();
  const Variant few{std::move(problem), rest.when, rest.least, most};
  if (rows.max() <= most) {
    rest = few;
  } else {
    rest.least = most + 1;
    step.variants.insert(step.variants.end() - 1, few);
  }
}

// True if no rows are left.
bool take_norm(Program& program, const Uses& uses, size_t index, const Product& product, bool evicts) {
  const int buffer = product.a.buffer;
  if (uses.writers[buffer].size() != 1 || uses.readers[buffer][0] != index) return false;
  Step &writer = program.steps[uses.writers[buffer][0]], &step = program.steps[index];
  const auto* norm = writer.as<RowNorm>();
  if (norm == nullptr || writer.variants[0].least > 0 ||
      norm->epilogue.result != product.a.regrouped({{0, 1}, {2}}))
    return false;
  const auto is_there = [&](const Access& access) { return access.view.buffer == buffer; };
  // What the norm keeps of its input will be stored later than now.
  const auto is_read_sooner = [&](const View& kept) {
    return std::ranges::any_of(uses.readers[kept.buffer], [&](size_t reader) { return reader <= index; });
  };
  const int most = most_normalized_rows(*norm);
  if (most < std::max<int64_t>(product.m().min(), 1) || (norm->kept && is_read_sooner(*norm->kept)) ||
      std::ranges::count_if(product.footprint().accesses, is_there) != 1)
    return false;
  const bool is_stored = uses.readers[buffer].size() > 1 || uses.is_output[buffer];
  take_rows(step, streamed_of(product, evicts, InputNorm{*norm, is_stored}), most, product.m());
  ir::add_layers(step.layers, writer.layers);
  writer.variants[0].least = most + 1;
  if (product.m().max() <= most) writer.variants.clear();
  return product.m().max() <= most || (most == kFewRows && !product.packed);
}

// Puts narrow weights in the place of `wide`, if a step makes it of those for one reader. Gives that step.
Step* take_packed(Program& program, const Uses& uses, View& wide, std::optional<Packed>& packed) {
  if (uses.writers[wide.buffer].size() != 1 || uses.readers[wide.buffer].size() != 1) return nullptr;
  Step& step = program.steps[uses.writers[wide.buffer][0]];
  const auto* dequantized = step.as<Dequantized>();
  if (dequantized == nullptr || step.result.regrouped({{}, {0}, {1}}) != wide) return nullptr;
  packed = dequantized->packed;
  wide.buffer = View::kNoBuffer, wide.is_weight = true;
  return &step;
}

}  // namespace

void stream_weights(Program& program) {
  const Uses uses(program);
  const bool evicts = !weights_fit_l2(program, uses);
  for (size_t index = 0; index < program.steps.size(); ++index) {
    Step& step = program.steps[index];
    const auto* matmul = step.as<Matmul>();
    if (matmul == nullptr || step.prepares()) continue;
    Product product = matmul->product;
    std::vector widening{take_packed(program, uses, product.b, product.packed)};
    if (product.gate) widening.push_back(take_packed(program, uses, product.gate->b, product.gate->packed));
    std::erase(widening, nullptr);
    const int most = product.packed ? kMostPackedRows : kFewRows;
    if (product.m().min() > most) continue;
    // Weights in L2 come so fast that staging many rows first would take as long.
    const bool gains = is_large(product) && (evicts || product.gate || product.m().min() <= kFewRows / 2);
    if (can_stream(product) && (product.packed || gains || !program.states.empty())) {
      if (!take_norm(program, uses, index, product, evicts))
        take_rows(step, streamed_of(product, evicts), most, product.m());
      for (Step* each : widening)
        each->variants[0].when = each->variants[0].when & at_least(product.m(), most + 1);
    } else if (widening.empty() && product.is_plain_half_layer() && !product.machine.has_mfma() &&
               is_large(product)) {
      take_rows(step, few_rows_of(product), kFewRows, product.m());
    }
  }
}

}  // namespace ingot::codegen
