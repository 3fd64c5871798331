// A row norm that is the first to read a gather or pointwise work computes that itself, and stores it for the
// other readers. An embedding or a residual sum then needs no launch of its own.
#include <algorithm>

#include "codegen/families/map/map.h"
#include "codegen/families/norm/row_norm.h"
#include "codegen/fuse/fuse.h"

namespace ingot::codegen {

void fuse_norm_inputs(Program& program) {
  const Uses uses(program);
  for (size_t index = 0; index < program.steps.size(); ++index) {
    Step& step = program.steps[index];
    const auto* norm = step.as<RowNorm>();
    if (norm == nullptr || step.prepares() || norm->epilogue.live) continue;
    const View& input = norm->input;
    const auto is_there = [&](const Access& access) { return access.view.buffer == input.buffer; };
    if (std::ranges::count_if(norm->footprint.accesses, is_there) != 1 || input.is_weight ||
        uses.writers[input.buffer].size() != 1 || uses.readers[input.buffer][0] != index)
      continue;
    Step& writer = program.steps[uses.writers[input.buffer][0]];
    const auto* map = writer.as<Inlinable>();
    if (map == nullptr || map->epilogue.live) continue;
    // The norm must load each element once, and in vectors as wide as those that it stores.
    const View inlined = map->inlined();
    const Size elements = product(inlined.layout.shape()), length = input.layout.size(1);
    if (map->epilogue.result.layout != inlined.layout || product(input.layout.shape()) != elements ||
        input.layout.distinct_elements() != elements ||
        widest_lanes({input}, length) < widest_lanes({norm->epilogue.result}, length))
      continue;
    NormOfRows fused = *norm;
    fused.kept = input, fused.input = inlined.with(input.layout);
    step.variants[0].problem = std::make_shared<RowNorm>(fused);
    ir::add_layers(step.layers, writer.layers);
    writer.variants.clear();
  }
}

}  // namespace ingot::codegen
