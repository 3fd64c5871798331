// Two narrow linear layers or pointwise convolutions in a row become one step, at the sizes where memory
// bounds them. What lies between them is then not read back, nor stored unless another step reads it. The two
// steps stay for the other sizes.
#include <algorithm>

#include "codegen/families/matmul/sm90.h"
#include "codegen/fuse/fuse.h"

namespace ingot::codegen {
namespace {

constexpr int64_t kLeastRows = 16384;  // for all multiprocessors to have a few tiles

// A step has two forms if it applies a norm only to few rows.
const Product* product_for_many_rows(const Step& step) {
  const Variant& last = step.variants.back();
  const auto* matmul = last.as<Sm90Matmul>();
  return matmul != nullptr && !step.prepares() && last.least <= kLeastRows &&
                 matmul->product.m().max() >= kLeastRows
             ? &matmul->product
             : nullptr;
}

}  // namespace

void chain_matmuls(Program& program) {
  const Uses uses(program);
  std::multimap<size_t, Step> added;
  std::set<size_t> taken;
  for (size_t i = 0; i < program.steps.size(); ++i) {
    Step& reading = program.steps[i];
    const Product* second = product_for_many_rows(reading);
    if (second == nullptr) continue;
    const int hidden = second->a.buffer;
    if (uses.writers[hidden].size() != 1 || uses.readers[hidden][0] != i ||
        taken.contains(uses.writers[hidden][0]))
      continue;
    Step& writing = program.steps[uses.writers[hidden][0]];
    const Product* first = product_for_many_rows(writing);
    const auto reads_hidden = [&](const Access& access) { return access.view.buffer == hidden; };
    // Only a widened tensor is worth a kernel that is slower at multiplying.
    if (first == nullptr || first->n().min() < 2 * std::min(first->depth().max(), second->n().max()) ||
        std::ranges::count_if(second->footprint().accesses, reads_hidden) != 1)
      continue;
    const auto chain = chain_of(*first, *second, uses.readers[hidden].size() > 1 || uses.is_output[hidden]);
    if (!chain) continue;

    const Condition many = at_least(first->m(), kLeastRows);
    Step fused{{{chain, reading.variants.back().when & many, kLeastRows}},
               reading.result,
               writing.layers,
               formatted("matmul + matmul, {} x {} x {}", Shape{first->m(), first->depth()},
                         Shape{first->n(), first->depth()}, Shape{second->n(), second->depth()})};
    ir::add_layers(fused.layers, reading.layers);
    for (Step* step : {&writing, &reading}) {
      for (Variant& variant : step->variants)
        variant.when = variant.when & !many, variant.most = std::min(variant.most, kLeastRows - 1);
    }
    taken.insert(i);
    added.emplace(i + 1, std::move(fused));
  }
  program.insert(std::move(added));
}

}  // namespace ingot::codegen
