#include "import/onnx/table.h"

namespace ingot::importer::onnx {
namespace {

// As two opposite corners, the lesser first. Overlap does not depend on which axis is which.
Value corners_of(Op op) {
  const std::vector<Value> halves = split(with_rank(op.x(), 3), 2, {2, 2});
  const Term a = halves[0], b = halves[1];
  if (op.flag("center_point_box")) return concatenate({build(a - b * 0.5), build(a + b * 0.5)}, 2);
  return concatenate({build(minimum(a, b)), build(maximum(a, b))}, 2);
}

// Every class of every image is a problem of its own.
Value non_max_suppression(Op op) {
  const auto is_given = [&](int position) { return op.has(position) && op[position]->shape != Shape{0}; };
  const Shape& shape = with_rank(op[1], 3)->shape;
  const Value boxes =
      flatten(broadcast_to(unsqueeze(corners_of(op), 1), {shape[0], shape[1], shape[2], 4}), 0, 1);
  const Value scores = flatten(op[1], 0, 1);
  const Value eligible = is_given(4) ? build(is_less(reshape_to(op[4], {}), scores)) : nullptr;
  const Suppression found =
      importer::suppress(boxes, scores, nullptr, eligible, is_given(3) ? op.number(3) : 0);
  const Term most = is_given(2) ? Term(reshape_to(op[2], {})) : Term(0);
  const Value kept =
      build(call(Fn::And, {found.kept, is_at_most(running(Reduction::Sum, found.kept, 1), most)}));
  const Value places = nonzero(ir::reshape(kept, shape));
  const Value image = select(places, 1, 0), label = select(places, 1, 1);
  return stack({image, label, index(ir::reshape(found.order, shape), {image, label, select(places, 1, 2)})},
               1);
}

Value roi_align_of(Op op) {
  op.choice("mode", {"avg"});
  const bool aligned =
      op.node.version >= 16 &&
      op.choice("coordinate_transformation_mode", {"half_pixel", "output_half_pixel"}) == "half_pixel";
  const ir::op::RoiAlign options{{op.positive("output_height", 1), op.positive("output_width", 1)},
                                 {op.number("spatial_scale", 1)},
                                 op.integer("sampling_ratio", 0) == 0 ? 0 : op.positive("sampling_ratio"),
                                 aligned};
  return importer::roi_align({with_rank(op.x(), 4)}, options, op[1], op[2], nullptr);
}

}  // namespace

Table detection_rows() {
  return {
      {"NonMaxSuppression", "center_point_box", non_max_suppression},
      {"RoiAlign",
       "coordinate_transformation_mode mode output_height output_width sampling_ratio spatial_scale",
       roi_align_of},
  };
}

}  // namespace ingot::importer::onnx
