#include "passes/weight_units.h"

#include "passes/views.h"

namespace ingot::passes {

using namespace ir;

namespace {

Value along_rows(Reduction kind, const Value& matrix) {
  return reshape(reduce(kind, matrix, {1}), {matrix->shape[0]});
}

Value times_columns(const Value& matrix, const Value& vector) {
  return apply(Fn::Mul, {matrix, cast(vector, DType::F32)});
}

}  // namespace

Value InUnits::restored(const Value& product) const {
  const Value wide = stored_as(product, DType::F32);
  return unit ? apply(Fn::Mul, {wide, unit}) : wide;
}

InUnits in_units(const Value& weight, const Value& scale) {
  if (weight->dtype != DType::F16) return {weight};
  const Value largest =
      along_rows(Reduction::Max, apply(Fn::Abs, {scale ? times_columns(weight, scale) : weight}));
  const Value unit =
      apply(Fn::Max, {apply(Fn::Mul, {largest, full({}, 0x1p-12, DType::F32)}), full({}, 1e-30, DType::F32)});
  // Not shared with the products above, which would then be stored in fp32.
  return {apply(Fn::Div, {weight, reshape(unit, {weight->shape[0], 1})}), unit};
}

Value folded_linear(const Value& x, const Value& scale, const Value& shift, const Value& weight, Value bias) {
  const InUnits units = scale ? in_units(weight, scale) : InUnits{weight};
  const Value scaled = scale ? stored_as(times_columns(units.relative, scale), weight->dtype) : weight;
  const Value result = units.restored(matmul(x, scaled));
  if (shift) {
    const Value moved = along_rows(Reduction::Sum, times_columns(weight, shift));
    bias = bias ? apply(Fn::Add, {moved, bias}) : moved;
  }
  return bias ? apply(Fn::Add, {result, bias}) : result;
}

bool is_linear_convolution(const Node& node) {
  const auto* convolution = node.as<op::Convolution>();
  return convolution != nullptr && *convolution == op::Convolution{} && !node.is_constant &&
         node.inputs[1]->is_constant && node.inputs[1]->shape[1] == 1 && node.inputs[1]->shape[2] == 1;
}

Value matrix_of(const Node& layer) {
  const Value& weight = layer.inputs[1];
  return reshaped(weight, {weight->shape[0], weight->shape.back()});
}

}  // namespace ingot::passes
