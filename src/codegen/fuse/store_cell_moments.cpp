// A convolution that writes a large image stores the moments of its cells, so that the group norm after it
// finds its statistics without reading the image.
#include "codegen/families/norm/group_norm.h"
#include "codegen/fuse/fuse.h"
#include "codegen/fuse/moments.h"

namespace ingot::codegen {

void store_cell_moments(Program& program) {
  const Uses uses(program);
  for (Step& step : program.steps) {
    const auto* measuring = step.as<GroupMoments>();
    const int width = measuring != nullptr ? measuring->norm.cell_width() : 0;
    if (width == 0) continue;
    GroupNorm norm = measuring->norm;
    const View image = norm.input.regrouped({{0, 1}, {2}});
    Step* writer = moments_writer(program, uses, image);
    if (writer == nullptr) continue;
    const std::optional<Moments> stored = writer->variants[0].as<Sm90Matmul>()->product.moments;
    if (stored && stored->cell_width != width) continue;

    const Shape cells{2, floor_div(image.layout.size(0), kCellPixels),
                      floor_div(image.layout.size(1), width)};
    norm.cells = stored ? stored->view : program.allocate(DType::F32, dense(cells));
    edit_product(*writer, INT64_MAX, [&](Product& product) { product.moments = {*norm.cells, width}; });
    // The chunks are now of cells, and so fewer.
    Step& applying = program.steps[uses.readers[step.result.buffer].at(0)];
    step.result = program.allocate(DType::F32, dense(norm.moments_shape()));
    step.variants[0].problem = std::make_shared<GroupMoments>(norm, step.result);
    applying.variants.back().problem = norm.apply(step.result);
  }
}

}  // namespace ingot::codegen
