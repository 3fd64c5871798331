// Quantised operators. They compute what ONNX defines, on the plain integer kernels.
#include "import/onnx/table.h"

namespace ingot::importer::onnx {
namespace {

// A scale or zero point, which may be one for all, for each place along an axis, or have a shape that
// broadcasts.
Value per(const Value& parameter, const Value& x, int64_t axis) {
  if (product(parameter->shape) == 1) return ir::reshape(parameter, {});
  if (parameter->rank() != 1) return parameter;
  return along(conform(parameter, {size_of(x, axis)}), axis_of(x, axis), x->rank());
}

// The same by the attributes of QuantizeLinear, which also allow one for each block.
Value spread(Op op, int position) {
  if (op.integer("block_size", 0) == 0) return per(op[position], op.x(), op.integer("axis", 1));
  const int axis = op.axis(1);
  const Size &size = size_of(op.x(), axis), block = op.positive("block_size");
  const Value blocks = conform(with_rank(op[position], op.x()->rank()), axis, ceil_div(size, block));
  return narrow(repeat_each(blocks, axis, block), axis, 0, size);
}

Value saturated(const Term& scaled, const Value& zero, DType dtype) {
  if (!is_integer(dtype) || bits_of(dtype) > 16)
    refuse("cannot quantise to {}; use uint8, int8 or int16", dtype);
  const Term whole = call(Fn::Round, {scaled});
  return build(minimum(maximum(zero ? whole + as_type(zero, DType::F32) : whole, Size(min_integer(dtype))),
                       Size(max_integer(dtype))),
               dtype);
}

Value centred(const Value& x, const Value& zero) {
  return build(zero ? as_type(x, DType::I32) - as_type(zero, DType::I32) : as_type(x, DType::I32));
}

// `saturate` concerns floats of 8 bits alone.
Value quantize(Op op) {
  const DType precision = op.dtype("precision", is_float(op[1]->dtype) ? op[1]->dtype : DType::F64);
  const Term quotient = as_type(op.x(), precision) / as_type(spread(op, 1), precision);
  // The division rounds to its precision before it is rounded to a whole number.
  const Term rounded = is_half(precision) ? as_type(as_type(quotient, DType::F32), precision) : quotient;
  return saturated(rounded, op.has(2) ? spread(op, 2) : nullptr,
                   op.dtype("output_dtype", op.has(2) ? op[2]->dtype : DType::U8));
}

Value dequantize(Op op) {
  const Term steps = as_type(centred(op.x(), op.has(2) ? spread(op, 2) : nullptr), DType::F32);
  return build(steps * spread(op, 1), op.dtype("output_dtype", op[1]->dtype));
}

std::vector<Value> quantize_dynamically(Op op) {
  const Term least = minimum(reduce_over(Reduction::Min, op.x(), all_axes(op.x()), false), 0);
  const Term most = maximum(reduce_over(Reduction::Max, op.x(), all_axes(op.x()), false), 0);
  const Value scale = build(where(is_equal(least, most), 1, (most - least) / 255));
  const Value zero = saturated(-least / scale, nullptr, DType::U8);
  return {saturated(Term(op.x()) / scale, zero, DType::U8), scale, zero};
}

Value centred_input(Op op, int position, int zero, int axis) {
  return centred(op[position], op.has(zero) ? per(op[zero], op[position], axis) : nullptr);
}

// The inputs 1 and 4 scale the operands, and 6 and 7 describe the result.
Value requantized(Op op, const Value& sums, int left_axis, int right_axis) {
  const auto scale = [&](int position, int axis) {
    return as_type(per(op[position], sums, axis), DType::F32);
  };
  const Term factor = scale(1, left_axis) * scale(4, right_axis) / scale(6, left_axis);
  return saturated(as_type(sums, DType::F64) * as_type(factor, DType::F64), per(op[7], sums, left_axis),
                   op[7]->dtype);
}

Value quantized_product(Op op) {
  return requantized(op, matrix_product(centred_input(op, 0, 2, -2), centred_input(op, 3, 5, -1)), -2, -1);
}

Value quantized_convolution(Op op) {
  return requantized(op, convolve(op, centred_input(op, 0, 2, 1), centred_input(op, 3, 5, 0), op.optional(8)),
                     1, 1);
}

}  // namespace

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
