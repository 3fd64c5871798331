// The quantised operators of ONNX's own domain.
#include "import/onnx/quantized.h"

namespace ingot::importer::onnx {
namespace {

bool is_byte(DType dtype) { return dtype == DType::I8 || dtype == DType::U8; }
double middle_of(DType dtype) { return dtype == DType::U8 ? 128 : 0; }
Term as_float32(const Term& x) { return as_type(x, DType::F32); }

// As `per`, by the attributes of QuantizeLinear, which also allow one for each block.
Value spread(Op op, const Value& parameter) {
  if (!parameter || parameter->rank() == 0) return parameter;
  if (op.integer("block_size", 0) == 0) return per(parameter, op.x(), op.integer("axis", 1));
  const int axis = op.axis(1);
  const Size &size = size_of(op.x(), axis), block = op.positive("block_size");
  const Value blocks = conform(with_rank(parameter, op.x()->rank()), axis, ceil_div(size, block));
  return narrow(repeat_each(blocks, axis, block), axis, 0, size);
}

// `zero` is as `zero_level` gives it.
Value saturated(const Term& scaled, const Value& zero, DType dtype) {
  const auto shifted = [&](const Term& x) { return zero ? x + as_float32(zero) : x; };
  if (dtype == DType::F8) return build(as_type(shifted(scaled), dtype));
  if (!is_integer(dtype) || bits_of(dtype) > 16)
    refuse("cannot quantise to {}; use uint8, int8, int16 or float8e4m3fn", dtype);
  const Term whole = shifted(call(Fn::Round, {scaled}));
  if (is_byte(dtype)) return build(as_float32(build(as_type(whole, DType::Q8))) + middle_of(dtype), dtype);
  return build(minimum(maximum(whole, Size(min_integer(dtype))), Size(max_integer(dtype))), dtype);
}

Term centred(const Value& x, const Value& zero) {
  return zero ? as_float32(levels_of(x)) - as_float32(zero) : as_float32(levels_of(x));
}

Value quantize(Op op) {
  const DType precision = op.dtype("precision", is_float(op[1]->dtype) ? op[1]->dtype : DType::F64);
  const DType dtype = op.dtype("output_dtype", op.has(2) ? op[2]->dtype : DType::U8);
  op.check_saturation(dtype);
  const Term quotient = as_type(op.x(), precision) / as_type(spread(op, op[1]), precision);
  // The division rounds to its precision before it is rounded to a whole number.
  const Term rounded = is_half(precision) ? as_type(as_float32(quotient), precision) : quotient;
  return saturated(rounded, spread(op, zero_level(op, 2, dtype)), dtype);
}

Value dequantize(Op op) {
  return build(centred(op.x(), spread(op, zero_level(op, 2, op.x()->dtype))) * spread(op, op[1]),
               op.dtype("output_dtype", op[1]->dtype));
}

std::vector<Value> quantize_dynamically(Op op) {
  const Term least = minimum(reduce_over(Reduction::Min, op.x(), all_axes(op.x()), false), 0);
  const Term most = maximum(reduce_over(Reduction::Max, op.x(), all_axes(op.x()), false), 0);
  const Value scale = build(where(is_equal(least, most), 1, (most - least) / 255));
  const Value zero = saturated(-least / scale, ir::full({}, -middle_of(DType::U8), DType::F32), DType::U8);
  return {saturated(Term(op.x()) / scale, levels_of(zero), DType::U8), scale, zero};
}

Value centred_input(Op op, int position, int zero, int axis) {
  const Value& x = op[position];
  if (!is_byte(x->dtype)) refuse("its input {} is {}; it must be int8 or uint8", position, x->dtype);
  return build(as_type(centred(x, per(zero_level(op, zero, x->dtype), x, axis)), DType::I32));
}

// The inputs 1 and 4 scale the operands, and 6 and 7 describe the result.
Value requantized(Op op, const Value& sums, int left_axis, int right_axis) {
  const auto scale = [&](int position, int axis) { return as_float32(per(op[position], sums, axis)); };
  const Term factor = scale(1, left_axis) * scale(4, right_axis) / scale(6, left_axis);
  const DType dtype = op[7]->dtype;
  return saturated(as_type(sums, DType::F64) * as_type(factor, DType::F64),
                   per(zero_level(op, 7, dtype), sums, left_axis), dtype);
}

Value quantized_product(Op op) {
  return requantized(op, matrix_product(centred_input(op, 0, 2, -2), centred_input(op, 3, 5, -1)), -2, -1);
}

Value quantized_convolution(Op op) {
  return requantized(op, convolve(op, centred_input(op, 0, 2, 1), centred_input(op, 3, 5, 0), op.optional(8)),
                     1, 1);
}

}  // namespace

Value levels_of(const Value& x) {
  if (!is_byte(x->dtype)) return x;
  // No operator gives Q8, so this is the last step of `saturated`.
  if (x->is<ir::op::Pointwise>() && x->inputs.size() == 1 && x->inputs[0]->dtype == DType::Q8)
    return x->inputs[0];
  return build(as_type(as_float32(x) - middle_of(x->dtype), DType::Q8));
}

Value per(const Value& parameter, const Value& x, int64_t axis) {
  if (!parameter) return nullptr;
  if (product(parameter->shape) == 1) return ir::reshape(parameter, {});
  if (parameter->rank() != 1) return parameter;
  return along(conform(parameter, {size_of(x, axis)}), axis_of(x, axis), x->rank());
}

Value zero_level(Op op, int position, DType dtype) {
  if (op.has(position) && op[position]->dtype != dtype)
    refuse("its zero point is {}, but must be {} as the quantised tensor is", op[position]->dtype, dtype);
  const std::optional<double> zero = op.has(position) ? op.uniform(position) : 0;
  if (!zero) return levels_of(op[position]);
  return *zero == middle_of(dtype) ? nullptr : ir::full({}, *zero - middle_of(dtype), DType::F32);
}

Table quantized_rows() {
  constexpr std::string_view kConv = "auto_pad dilations group kernel_shape pads strides";
  return {
      {"QuantizeLinear", "axis block_size output_dtype precision saturate", quantize},
      {"DequantizeLinear", "axis block_size output_dtype", dequantize},
      {"DynamicQuantizeLinear", "", quantize_dynamically},
      {"MatMulInteger", "",
       [](Op op) { return matrix_product(centred_input(op, 0, 2, -2), centred_input(op, 1, 3, -1)); }},
      {"ConvInteger", kConv,
       [](Op op) { return convolve(op, centred_input(op, 0, 2, 1), centred_input(op, 1, 3, 0), nullptr); }},
      {"QLinearMatMul", "", quantized_product},
      {"QLinearConv", kConv, quantized_convolution},
  };
}

}  // namespace ingot::importer::onnx
