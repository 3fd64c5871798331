// A convolution that holds tiles of pixels, as a stem's does, also computes the max pooling that alone reads
// its result. That result is then never stored.
#include "codegen/families/matmul/halo.h"
#include "codegen/fuse/fuse.h"

namespace ingot::codegen {

void fuse_pools(Program& program) {
  const Uses uses(program);
  for (Step& step : program.steps) {
    const auto* pooling = step.as<Pooling>();
    const int image = pooling != nullptr ? pooling->input.buffer : View::kNoBuffer;
    if (image == View::kNoBuffer || uses.writers[image].size() != 1 || uses.readers[image].size() != 1 ||
        uses.is_output[image] || Footprint().read(pooling->epilogue.operands).buffers(false).contains(image))
      continue;
    Step& writer = program.steps[uses.writers[image][0]];
    if (writer.variants.size() != 1 || writer.prepares()) continue;
    auto both = pooled_halo(*writer.variants[0].problem, *pooling);
    if (!both) continue;
    step.variants[0].problem = std::move(both);
    step.summary = writer.summary + ", pooled";
    ir::add_layers(writer.layers, step.layers);
    step.layers = writer.layers;
    writer.variants.clear();
  }
}

}  // namespace ingot::codegen
