// Weights and products that a model has in 8 or 4 bits already.
#include "import/composites/composites.h"
#include "ir/packed.h"

namespace ingot::importer {

Value dequantized_weight(const Value& levels, const Value& scales, const Value& zero_points, int64_t bits,
                         DType dtype) {
  if (levels->rank() != 2 || scales->rank() != 2 ||
      !(product(levels->shape) + product(scales->shape)).is_constant() ||
      scales->shape[0] != levels->shape[0] || (zero_points && zero_points->shape != scales->shape) ||
      scales->shape[1] == 0 || !divisible(levels->shape[1], scales->shape[1].constant())) {
    refuse("scales of {} do not fit a quantised weight of {}", scales->shape, levels->shape);
  }
  const int64_t depth = levels->shape[1].constant(), group = depth / scales->shape[1].constant();
  const bool is_signed = is_narrow(levels->dtype) || levels->dtype == DType::I8;
  if (ir::suits_dequantize(depth, group) && dtype != DType::F64 &&
      (zero_points ? bits <= 4 && (is_half(scales->dtype) || scales->dtype == DType::F32) : is_signed)) {
    return ir::pack_weights({group, true},
                            levels->dtype == DType::I8 && !zero_points ? ir::cast(levels, DType::Q8) : levels,
                            scales, zero_points, dtype);
  }
  const auto spread = [&](const Value& x) { return as_type(repeat_each(x, 1, group), DType::F32); };
  const Term steps = as_type(levels, DType::F32);
  return build((zero_points ? steps - spread(zero_points) : steps) * spread(scales), dtype);
}

Value scaled_product(const Value& a, const Value& b, const Value& a_scales, const Value& b_scales,
                     const Value& bias, DType dtype) {
  const auto is_outside_sum = [](const Value& scales, int along_k) {
    return is_float(scales->dtype) && bits_of(scales->dtype) >= 16 &&
           (product(scales->shape) == 1 || (scales->rank() == 2 && scales->shape[along_k] == 1));
  };
  if (!is_outside_sum(a_scales, 1) || !is_outside_sum(b_scales, 0))
    refuse("scales of {} and {} are by block; use one for each tensor or row", a_scales->shape,
           b_scales->shape);
  // Passes write short products as pointwise work, in their operands' type.
  const DType operands = a->dtype == b->dtype && a->shape.back().min() >= 16 ? a->dtype : DType::F32;
  const Term scaled =
      Term(matrix_product(ir::cast(a, operands), ir::cast(b, operands))) * a_scales * b_scales;
  return build(bias ? scaled + bias : scaled, dtype);
}

}  // namespace ingot::importer
