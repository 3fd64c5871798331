// Scale and shift are nodes of their own, which passes fuse into the norm or fold into weights.
#include "import/composites/composites.h"

namespace ingot::importer {
namespace {

Value scale_and_shift(Value x, const Value& scale, const Value& shift) {
  if (scale) x = build(Term(x) * broadcast_to(scale, x->shape), x->dtype);
  if (shift) x = build(Term(x) + broadcast_to(shift, x->shape), x->dtype);
  return x;
}

Value scale_and_shift_channels(const Value& x, const Value& scale, const Value& shift) {
  const auto per_channel = [&](const Value& vector) {
    return vector ? along(conform(vector, {size_of(x, 1)}), 1, x->rank()) : nullptr;
  };
  return scale_and_shift(x, per_channel(scale), per_channel(shift));
}

}  // namespace

Value softmax(NormKind kind, const Value& x, int axis) {
  return ir::normalize(kind, x, x->rank() == 0 ? Axes{} : Axes{axis});
}

Value layer_norm(NormKind kind, const Value& x, int axes, const Value& weight, const Value& bias,
                 double epsilon) {
  return scale_and_shift(ir::normalize(kind, x, axes_from(-axes, 0), epsilon), weight, bias);
}

Value group_norm(const Value& x, int64_t groups, const Value& weight, const Value& bias, double epsilon) {
  const auto width = groups > 0 ? exact_div(size_of(x, 1), groups) : std::nullopt;
  if (!width) refuse("{} channels do not make {} groups", size_of(x, 1), groups);
  const Value last = move_axis(x, 1, -1);
  const Value grouped =
      ir::reshape(last, {x->shape[0], product({x->shape.begin() + 2, x->shape.end()}), groups, *width});
  const Value normalized = ir::normalize(NormKind::Standard, grouped, {1, 3}, epsilon);
  return scale_and_shift_channels(move_axis(ir::reshape(normalized, last->shape), -1, 1), weight, bias);
}

Value batch_norm(const Value& x, const Value& mean, const Value& variance, const Value& weight,
                 const Value& bias, double epsilon) {
  if (!mean || !variance) {
    Axes axes = all_axes(x);
    std::erase(axes, 1);
    return scale_and_shift_channels(ir::normalize(NormKind::Standard, x, axes, epsilon), weight, bias);
  }
  const DType dtype = ir::computed_as(x->dtype);
  const Term inverse = call(Fn::Rsqrt, {as_type(variance, dtype) + epsilon});
  const Value scale = build(weight ? inverse * weight : inverse, dtype);
  const Term moved = Term(mean) * scale;
  return scale_and_shift_channels(x, scale, build(bias ? bias - moved : -moved, dtype));
}

}  // namespace ingot::importer
