// A layer or RMS norm between matmuls needs no launch: the matmul before it stores each row's moments, and
// those after it apply them. kernels/matmul/sm90_norm.cuh has the arithmetic. With many rows that costs more
// than a launch, so a dynamic model keeps the norm for those.
#include <algorithm>
#include <utility>

#include "codegen/families/norm/row_norm.h"
#include "codegen/families/reduce/reduce.h"
#include "codegen/fuse/fuse.h"
#include "codegen/fuse/moments.h"
#include "passes/norm_folding.h"

namespace ingot::codegen {
namespace {

struct NormReader {
  size_t step;
  std::optional<size_t> operand;  // of the epilogue; without one, the norm is the left operand
};

View as_one_batch(const View& matrix) { return matrix.regrouped({{}, {0}, {1}}); }

// Empty unless each is a linear layer that reads the whole result once, and applies no other norm.
std::vector<NormReader> readers_of(const Program& program, const Uses& uses, const View& result) {
  std::vector<NormReader> readers;
  for (const size_t index : uses.readers[result.buffer]) {
    const Step& step = program.steps[index];
    const auto* matmul = step.as<Sm90Matmul>();
    const auto is_there = [&](const Access& access) { return access.view.buffer == result.buffer; };
    if (matmul == nullptr || !passes::is_linear(*step.node) || matmul->product.norm ||
        is_narrow(matmul->product.a.dtype) ||
        std::ranges::count_if(matmul->footprint.accesses, is_there) != 1)
      return {};
    const std::vector<View>& operands = matmul->product.epilogue.operands;
    const auto operand = std::ranges::find(operands, result);
    if (operand == operands.end() && matmul->product.a != result) return {};
    readers.push_back({index, operand != operands.end() ? std::optional<size_t>(operand - operands.begin())
                                                        : std::nullopt});
  }
  return readers;
}

// Makes the epilogue normalise the reader's value: (value - mean) * scale for an operand, and for the product
// or its gate, (value - mean * column sum) * scale.
void apply_in_epilogue(Product& product, std::optional<size_t> operand,
                       const std::vector<View>& column_sums) {
  using ir::Fn;
  Epilogue& epilogue = product.epilogue;
  ir::Expr given = std::exchange(epilogue.expr, {});
  if (given.empty()) given.operand(0, *epilogue.value);
  ir::Expr& expr = epilogue.expr;
  const auto add_operand = [&](const View& view) {
    epilogue.operands.push_back(view);
    return expr.operand(static_cast<int>(epilogue.operands.size()), DType::F32);
  };
  std::vector<int> sums;
  for (const View& view : column_sums) {
    const View row = view.regrouped({{}, {}, {0}});
    sums.push_back(add_operand(row.with(broadcast(row.layout, epilogue.result.layout.shape()))));
  }
  FoldedNorm& norm = *product.norm;
  norm.mean_operand = epilogue.operands.size(), norm.scale_operand = norm.mean_operand + 1;
  const int mean = add_operand(product.made_operand()), scale = add_operand(product.made_operand());
  const auto apply = [&](Fn fn, int a, int b) { return expr.apply(fn, DType::F32, {a, b}); };

  std::vector<int> moved;
  for (ir::Instruction instruction : given.instructions) {
    for (int& argument : instruction.arguments) argument = moved[argument];
    expr.instructions.push_back(instruction);
    int value = static_cast<int>(expr.instructions.size()) - 1;
    const auto is_operand = [&](size_t i) {
      return instruction.fn == Fn::Operand && instruction.operand == static_cast<int>(i);
    };
    const bool is_gate = product.gate && is_operand(product.gate->operand + 1);
    if (operand ? is_operand(*operand + 1) : is_operand(0) || is_gate) {
      if (!norm.is_rms)
        value = apply(Fn::Sub, value, operand ? mean : apply(Fn::Mul, mean, sums[is_gate ? 1 : 0]));
      value = apply(Fn::Mul, value, scale);
    }
    moved.push_back(value);
  }
}

class NormFolder {
 public:
  explicit NormFolder(Program& program) : program_(program), uses_(program) {}

  void run() {
    for (Step& step : program_.steps) {
      const auto* norm = step.as<RowNorm>();
      if (norm != nullptr && passes::is_foldable_norm(*step.node) && norm->epilogue.expr.empty() &&
          norm->epilogue.result.dtype == norm->input.dtype && !uses_.is_output[step.result.buffer])
        fold(step, *norm);
    }
    program_.insert(std::move(added_));
  }

 private:
  void fold(Step& step, const RowNorm& norm) {
    const std::vector<NormReader> readers = readers_of(program_, uses_, as_one_batch(norm.epilogue.result));
    int64_t columns = 0;
    for (const NormReader& reader : readers) {
      const Product& product = program_.steps[reader.step].as<Sm90Matmul>()->product;
      if (!reader.operand) columns += product.n().constant() * (product.gate ? 2 : 1);
    }
    const int64_t most_rows = passes::most_folded_rows(columns);
    const Size rows = norm.input.layout.size(0);
    Step* writer = moments_writer(program_, uses_, norm.input);
    if (readers.empty() || writer == nullptr || rows.min() > most_rows) return;

    const std::optional<Moments> stored = writer->variants[0].as<Sm90Matmul>()->product.moments;
    const View parts =
        stored
            ? stored->view
            : program_.allocate(
                  DType::F32, dense({floor_div(norm.input.layout.size(1), passes::kNormPartWidth), rows, 2}));
    edit_product(*writer, most_rows, [&](Product& product) { product.moments = {parts}; });
    for (const NormReader& reader : readers)
      edit_product(program_.steps[reader.step], most_rows,
                   [&](Product& product) { apply(product, reader, norm, parts); });
    step.variants[0].least = most_rows + 1;
    if (rows.max() <= most_rows) step.variants.clear();
  }

  void apply(Product& product, const NormReader& reader, const RowNorm& norm, const View& parts) {
    const bool is_rms = norm.op.kind == ir::op::Normalize::Kind::Rms;
    product.norm = {parts, is_rms, norm.op.epsilon, !is_rms && !reader.operand};
    (reader.operand ? product.epilogue.operands[*reader.operand] : product.a) = as_one_batch(norm.input);
    std::vector<View> column_sums;
    if (product.norm->centres_a) column_sums.push_back(prepare_sums(product.b, reader.step));
    if (product.norm->centres_a && product.gate)
      column_sums.push_back(prepare_sums(product.gate->b, reader.step));
    apply_in_epilogue(product, reader.operand, column_sums);
  }

  // Along k, of the weight as it is rounded.
  View prepare_sums(const View& weight, size_t reader) {
    const View matrix = weight.regrouped({{0, 1}, {2}});
    View sums = program_.allocate(DType::F32, dense({matrix.layout.size(0)}), true);
    added_.emplace(reader,
                   Step{lower_reduce(program_.machine, ir::Reduction::Sum, matrix,
                                     {.value = weight.dtype, .result = sums}),
                        sums, program_.steps[reader].layers, formatted("sum, {}", matrix.layout.shape())});
    return sums;
  }

  Program& program_;
  const Uses uses_;
  std::multimap<size_t, Step> added_;
};

}  // namespace

void fold_norms(Program& program) { NormFolder(program).run(); }

}  // namespace ingot::codegen
