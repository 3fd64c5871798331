// Pointwise work whose result only a linear layer or pointwise convolution reads is done by that one's
// kernel, as it multiplies. A batch norm and ReLU before a convolution then cost no launch and no pass over
// memory. One operand must be a matrix that TMA can load, and the others must vary by column alone.
#include <algorithm>

#include "codegen/families/attention/attention.h"
#include "codegen/families/map/map.h"
#include "codegen/families/matmul/sm90.h"
#include "codegen/fuse/fuse.h"
#include "codegen/fuse/moments.h"
#include "codegen/render/tma.h"

namespace ingot::codegen {
namespace {

bool takes_prologue(const Variant& variant) {
  const auto* matmul = variant.as<Sm90Matmul>();
  if (matmul == nullptr) return false;
  const Product& product = matmul->product;
  const auto is_there = [&](const Access& access) { return access.view.buffer == product.a.buffer; };
  return is_half(product.a.dtype) && !product.patches && !product.norm && !product.epilogue.live &&
         product.depth().is_constant() && divisible(product.depth(), 8) &&
         std::ranges::count_if(matmul->footprint.accesses, is_there) == 1;
}

// Each tile of columns repeats the work. It must stay below what a store and a load of the element cost.
bool gains_from_prologue(const Product& product, const Prologue& prologue) {
  constexpr int64_t kUsualTile = 128, kMostInstructions = 28;
  constexpr int kWiderLoad = 3;  // what fetching a float again costs, more than a half
  constexpr int64_t kMostOperands = 4, kMostFloats = 4096;  // in registers, and in shared memory
  const int64_t tiles = blocks_of(product.n().max() * (product.gate ? 2 : 1), kUsualTile);
  const auto operands = std::ssize(prologue.columns);
  return tiles * (prologue.instructions() + (is_half(prologue.input.dtype) ? 0 : kWiderLoad)) <=
             kMostInstructions &&
         operands <= kMostOperands && operands * product.depth().constant() <= kMostFloats;
}

// The same product, from the operands of the work that writes its left one.
std::optional<Product> with_prologue(Product fused, const Epilogue& work) {
  const Shape shape = fused.a.layout.shape();
  if (product(shape) != product(work.result.layout.shape())) return std::nullopt;
  const std::optional<Epilogue> matrices = work.reshaped(shape);
  if (!matrices || matrices->result != fused.a) return std::nullopt;
  const std::vector<View>& operands = matrices->operands;
  const auto has_rows = [](const View& x) { return varies_along(x.layout, 0) || varies_along(x.layout, 1); };
  const auto is_like_a = [&](const View& x) {
    return x.buffer != View::kNoBuffer && has_tiled_kernels(x.dtype) && tma_can_describe(x);
  };
  auto input = std::ranges::find_if(operands, has_rows);
  if (input == operands.end()) input = std::ranges::find_if(operands, is_like_a);  // a single row
  if (input == operands.end() || !is_like_a(*input)) return std::nullopt;

  Prologue prologue{
      work.expr, *input, static_cast<size_t>(input - operands.begin()), {}, work.overflow_fault};
  for (const View& operand : operands) {
    if (&operand == &*input) continue;
    if (has_rows(operand) || computed_type(operand.dtype) != "float") return std::nullopt;
    prologue.columns.push_back(operand.regrouped({{2}}));
  }
  if (!gains_from_prologue(fused, prologue)) return std::nullopt;
  fused.a.buffer = View::kNoBuffer, fused.prologue = std::move(prologue);
  return fused;
}

// Such a layer may become part of that attention's kernel, which saves more and takes no prologue.
bool feeds_attention(const Program& program, const Uses& uses, const Step& step) {
  return std::ranges::any_of(uses.readers[step.result.buffer], [&](size_t reader) {
    const Variants& variants = program.steps[reader].variants;
    return !variants.empty() && variants[0].as<FastAttention>() != nullptr;
  });
}

}  // namespace

void fuse_prologues(Program& program) {
  const Uses uses(program);
  for (Step& step : program.steps) {
    if (step.prepares() || !std::ranges::all_of(step.variants, takes_prologue)) continue;
    const Product& product = step.variants[0].as<Sm90Matmul>()->product;
    const int between = product.a.buffer;
    if (product.a.is_weight || uses.writers[between].size() != 1 || uses.readers[between].size() != 1 ||
        uses.is_output[between] || feeds_attention(program, uses, step))
      continue;
    Step& writer = program.steps[uses.writers[between][0]];
    const auto* map = writer.as<Inlinable>();
    if (map == nullptr || map->elements.value || map->epilogue.live) continue;
    const std::optional<Product> fused = with_prologue(product, map->epilogue);
    if (!fused) continue;
    edit_product(step, INT64_MAX, [&](Product& each) { each.a = fused->a, each.prologue = fused->prologue; });
    ir::add_layers(step.layers, writer.layers);
    writer.variants.clear();
  }
}

}  // namespace ingot::codegen
