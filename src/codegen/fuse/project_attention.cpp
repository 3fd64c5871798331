// Short self-attention and the linear layer that makes its queries, keys and values become one step, at the
// sizes where that is faster. The two steps stay for the other sizes.
#include <algorithm>

#include "codegen/families/attention/projected.h"
#include "codegen/fuse/fuse.h"

namespace ingot::codegen {
namespace {

// A projection has two forms if it applies a norm only to few rows.
Variants fuse_each_form(const Variants& projections, const Attention& attention, const SymbolValues& sample) {
  Variants variants;
  for (auto first = projections.begin(), end = first; first != projections.end(); first = end) {
    end =
        std::find_if(first, projections.end(), [&](const Variant& x) { return x.problem != first->problem; });
    const auto* matmul = first->as<Sm90Matmul>();
    if (matmul == nullptr) continue;
    const Size rows = matmul->product.m();
    for (Variant& fused : projected_attention(matmul->product, attention, sample)) {
      fused.when = fused.when & at_least(rows, first->least) & at_most(rows, std::prev(end)->most);
      if (!fused.when.never()) variants.push_back(std::move(fused));
    }
  }
  return variants;
}

}  // namespace

void project_attention(Program& program) {
  const Uses uses(program);
  std::multimap<size_t, Step> added;
  for (size_t i = 0; i < program.steps.size(); ++i) {
    Step& attending = program.steps[i];
    const auto* kernel = attending.variants[0].as<FastAttention>();
    if (kernel == nullptr || attending.prepares()) continue;
    const View& queries = kernel->attention.inputs[0];
    if (uses.readers[queries.buffer] != std::vector{i} || uses.writers[queries.buffer].size() != 1 ||
        uses.is_output[queries.buffer])
      continue;
    Step& projecting = program.steps[uses.writers[queries.buffer][0]];
    Step fused{fuse_each_form(projecting.variants, kernel->attention, attending.variants[0].sample),
               attending.result, attending.layers};
    if (fused.variants.empty()) continue;

    const Product& projection = projecting.variants.back().as<Sm90Matmul>()->product;
    fused.summary = formatted("projection + attention, {} x {}", queries.layout.shape(),
                              Shape{projection.n(), projection.depth()});
    ir::add_layers(fused.layers, projecting.layers);
    for (const Variant& taken : fused.variants) {
      for (Step* step : {&projecting, &attending}) {
        for (Variant& variant : step->variants) variant.when = variant.when & !taken.when;
      }
    }
    added.emplace(i + 1, std::move(fused));
  }
  program.insert(std::move(added));
}

}  // namespace ingot::codegen
