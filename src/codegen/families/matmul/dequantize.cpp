#include "codegen/families/matmul/dequantize.h"

#include "codegen/families/map/map.h"

namespace ingot::codegen {

Variants lower_op(const ir::op::Dequantize& op, const NodeContext& context) {
  const Packed packed{context.inputs[0],
                      context.inputs[1].regrouped({{0}, axis_range(1, context.inputs[1].layout.rank())}),
                      op.group};
  const Size depth = context.node->shape[1];
  const int lanes = map_lanes(context.epilogue, depth);
  const auto value = [=](Writer& writer) {
    const bool has_nibbles = packed.bits() == 4;
    writer.load_function("elements", packed.elements, {"row", "at"}, has_nibbles ? 1 : lanes);
    writer.load_function("scales", packed.scales, {"row", "at"}, has_nibbles ? 2 : 1);
    return Names{formatted("return dequantize<lanes, {0}>(*this, i / {1}, i % {1});", op.group, depth)};
  };
  return only<Dequantized>(lower_map({"matmul/dequantize.cuh", "map"}, "dequantize",
                                     Footprint().read(context.inputs), context.epilogue, lanes, value),
                           packed);
}

}  // namespace ingot::codegen
