// Non-maximum suppression and RoIAlign.
#include "import/composites/indexing.h"

namespace ingot::importer {

Suppression suppress(const Value& boxes, const Value& scores, const Value& classes, const Value& eligible,
                     double threshold) {
  if (boxes->rank() != 3 || boxes->shape[2] != 4 || !is_float(boxes->dtype))
    refuse("boxes are {}{}; give 4 floats for each", boxes->dtype, boxes->shape);
  const Shape shape{boxes->shape[0], boxes->shape[1]};
  const Value order = sorted_positions(conform(scores, shape), 1, true, shape[1]);
  if (product(shape) == 0) return {order, ir::full(shape, Size(0), DType::Bool)};
  // Negative groups are the ineligible ones, so classes are folded onto the others, one to one.
  Term group = ir::full(shape, Size(0), DType::I64);
  if (classes) {
    const Term given = as_type(conform(classes, shape), DType::I64);
    group = where(is_less(given, 0), given * -2 - 1, given * 2);
  }
  if (eligible) group = where(conform(eligible, shape), group, -1);
  const Value groups = classes || eligible ? gather_elements(build(group), 1, order) : build(group);
  return {order, ir::suppress(ir::gather(boxes, {positions(order, 0), order}, false), groups, threshold)};
}

Value roi_align(const std::vector<Value>& features, const ir::op::RoiAlign& options, const Value& boxes,
                const Value& images, const Value& levels) {
  if (features.empty() || features[0]->rank() != 4 || boxes->rank() != 2)
    refuse("expected features [batch, channels, h, w] and boxes [n, 4]");
  const Value& first = features[0];
  const Shape count{boxes->shape[0]};
  std::vector<Value> inputs{ir::cast(boxes, ir::computed_as(first->dtype)),
                            checked_indices(conform(images, count), first->shape[0], false),
                            levels ? checked_indices(conform(levels, count), std::ssize(features), false)
                                   : ir::full(count, Size(0), DType::I64)};
  for (const Value& feature : features)
    inputs.push_back(move_axis(conform(conform(feature, 0, first->shape[0]), 1, first->shape[1]), 1, -1));
  return move_axis(ir::roi_align(options, inputs), -1, 1);
}

}  // namespace ingot::importer
