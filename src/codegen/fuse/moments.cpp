#include "codegen/fuse/moments.h"

#include <algorithm>

#include "passes/norm_folding.h"

namespace ingot::codegen {

Step* moments_writer(Program& program, const Uses& uses, const View& matrix) {
  if (matrix.buffer == View::kNoBuffer) return nullptr;
  const auto suits = [&](const Variant& variant) {
    const auto* matmul = variant.as<Sm90Matmul>();
    return matmul != nullptr && stores_by_tma(matmul->product) &&
           matmul->product.epilogue.result.regrouped({{0, 1}, {2}}) == matrix;
  };
  for (const size_t writer : uses.writers[matrix.buffer]) {
    Step& step = program.steps[writer];
    if (step.node && passes::can_store_moments(*step.node) && std::ranges::all_of(step.variants, suits))
      return &step;
  }
  return nullptr;
}

void edit_product(Step& step, int64_t most_rows, const std::function<void(Product&)>& edit) {
  Variants forms;
  for (const Variant& variant : step.variants) {
    Product product = variant.as<Sm90Matmul>()->product;
    const bool goes_beyond = std::min(variant.most, product.rows().max()) > most_rows;
    if (variant.least <= most_rows) {
      edit(product);
      forms.push_back({std::make_shared<Sm90Matmul>(product), variant.when, variant.least,
                       goes_beyond ? most_rows : variant.most});
    }
    if (goes_beyond)
      forms.push_back({variant.problem, variant.when, std::max(variant.least, most_rows + 1), variant.most});
  }
  step.variants = std::move(forms);
}

}  // namespace ingot::codegen
