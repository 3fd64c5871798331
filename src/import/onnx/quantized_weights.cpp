// Linear layers whose weights are quantised, whatever their inputs are.
#include <bit>

#include "import/onnx/quantized.h"

namespace ingot::importer::onnx {
namespace {

// [out, groups]. Zero points come packed as the weights are, or as floats.
Value zero_points_of(Op op, const Shape& shape, int64_t bits) {
  if (!op.has(3)) return ir::full(shape, Size(1 << (bits - 1)), DType::U8);
  if (is_float(op[3]->dtype)) return reshape_to(op[3], shape);
  return narrow(unpacked(reshape_to(op[3], {shape[0], ceil_div(shape[1] * bits, 8)}), bits), 1, 0, shape[1]);
}

// Corrects `y`, a product of x with weights that still lack these zero points. Each multiplies a block's sum.
Value less_zero_points(const Value& x, const Value& y, const Value& scales, const Term& zeros) {
  const Size &blocks = scales->shape[1], block = floor_div(x->shape.back(), blocks);
  // Unlike a sum, a mean cannot overflow a half.
  const Value means =
      reduce_over(Reduction::Mean, unflatten(x, x->rank() - 1, {blocks, block}), {x->rank()}, false);
  const Value factors = build(zeros * as_type(scales, DType::F32) * block);
  return build(y - Term(linear(ir::cast(means, DType::F32), factors, nullptr)), y->dtype);
}

// `accuracy_level` allows less accuracy than this gives.
Value matmul_nbits(Op op) {
  const int64_t depth = op.positive("K"), rows = op.positive("N"), block = op.positive("block_size");
  const int64_t bits = op.integer("bits", 4), blocks = (depth + block - 1) / block;
  if (bits != 2 && bits != 4 && bits != 8) refuse("bits is {}; quantise to 2, 4 or 8 bits", bits);
  if (block < 16 || !std::has_single_bit<uint64_t>(block))
    refuse("block_size is {}; it must be a power of 2, from 16 on", block);
  if (op.integer("weight_prepacked", 0) != 0)
    refuse("weight_prepacked is {}, a layout for onnxruntime's own kernels; quantise without it",
           op.integer("weight_prepacked", 0));
  const Value x = conform(with_rank(op.x(), 1, true), op.x()->rank() - 1, depth);
  if (!is_float(x->dtype) || op[2]->dtype != x->dtype)
    refuse("the input is {} and the scales are {}; they must be floats of one type", x->dtype, op[2]->dtype);
  Value levels = unpacked(reshape_to(op[1], {rows, blocks * block * bits / 8}), bits);
  Value scales = reshape_to(op[2], {rows, blocks}), zeros = zero_points_of(op, scales->shape, bits);
  const auto weights = [&](const Value& zero_points) {
    return narrow(dequantized_weight(levels, scales, zero_points, bits, x->dtype), 1, 0, depth);
  };
  const Value bias = op.has(5) ? conform(op[5], {rows}) : nullptr;
  if (op.has(4)) {
    const Value groups = narrow(with_rank(op[4], 1), 0, 0, depth);
    levels = narrow(levels, 1, 0, depth);
    for (Value* each : {&scales, &zeros}) *each = ir::index_select(*each, 1, groups);
  }
  if (bits == 8)
    levels = levels_of(levels), zeros = op.has(3) ? build(as_type(zeros, DType::F32) - 128) : nullptr;
  // The kernels subtract only whole zero points, and only from nibbles.
  Value whole = bits == 8 ? nullptr : zeros;
  if (whole && is_float(whole->dtype)) whole = build(minimum(maximum(call(Fn::Round, {zeros}), 0), 15));
  const Value given = weights(whole);
  if (whole == zeros) return linear(x, given, bias);
  if (!given->is<ir::op::Dequantize>()) return linear(x, weights(zeros), bias);
  const Term rest = whole ? as_type(zeros, DType::F32) - whole : Term(zeros);
  return less_zero_points(x, linear(x, given, bias), scales, rest);
}

}  // namespace

Value unpacked(const Value& bytes, int64_t bits) {
  if (bytes->dtype != DType::U8) refuse("packed integers must be uint8, not {}", bytes->dtype);
  if (bits == 8) return bytes;
  const Size radix = 1 << bits;
  const Term unit = call(Fn::Pow, {radix, as_type(ir::iota(8 / bits), DType::I32)});
  const Term shifted = call(Fn::Div, {as_type(unsqueeze(bytes, -1), DType::I32), unit});
  return flatten(build(call(Fn::Fmod, {shifted, radix}), DType::U8), -2, -1);
}

Value kept_narrow(Op op, const Value& weights) {
  const bool is_transposed = weights->is<ir::op::Permute>();
  const std::optional<Reader> maker = op.dequantizer_of(is_transposed ? weights->inputs[0] : weights);
  if (!maker || !weights->is_constant || bits_of(maker->x()->dtype) != 8) return weights;
  const Value& x = maker->x();
  const int summed = is_transposed ? 0 : 1;
  const int64_t block = maker->integer("block_size", 0);
  if (block != 0 && (maker->axis(1) != summed || !divisible(x->shape[summed], block))) return weights;
  Shape groups = x->shape;
  groups[summed] = block != 0 ? floor_div(x->shape[summed], block) : 1;
  const auto by_rows = [&](const Value& matrix) { return transpose(matrix, 1, summed); };
  // Null if it differs within a group.
  const auto by_group = [&](const Value& parameter) -> Value {
    const Value shaped = block != 0 ? parameter : per(parameter, x, maker->integer("axis", 1));
    const bool fits = shaped->rank() == 0 || (shaped->rank() == 2 && shaped->shape[summed] == groups[summed]);
    return fits ? by_rows(broadcast_to(shaped, groups)) : nullptr;
  };
  const Value scales = by_group((*maker)[1]);
  if (!scales || !is_float(scales->dtype)) return weights;
  Value given;
  if (maker->has_nibbles(0)) {
    const auto from_zero = [&](const Value& nibbles) {
      return build(Term(nibbles) + (x->dtype == DType::I8 ? 8 : 0), DType::U8);
    };
    const Value zeros = by_group(from_zero(maker->has(2) ? (*maker)[2] : ir::full({}, Size(0), x->dtype)));
    if (zeros) given = dequantized_weight(by_rows(from_zero(x)), scales, zeros, 4, weights->dtype);
  } else if (!zero_level(*maker, 2, x->dtype)) {
    given = dequantized_weight(by_rows(levels_of(x)), scales, nullptr, 8, weights->dtype);
  }
  return given && given->is<ir::op::Dequantize>() ? given : weights;
}

Table quantized_weight_rows() {
  return {
      {"com.microsoft::MatMulNBits", "K N accuracy_level bits block_size weight_prepacked", matmul_nbits}};
}

}  // namespace ingot::importer::onnx
