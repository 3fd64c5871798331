// Products and norms.
#include "import/onnx/quantized.h"

namespace ingot::importer::onnx {
namespace {

double epsilon(Op op) { return op.number("epsilon", 1e-5F); }

Value multiply_matrices(Op op) {
  const Value& b = op[1];
  return matrix_product(op[0], b->rank() == 2 ? transpose(kept_narrow(op, transpose(b, 0, 1)), 0, 1) : b);
}

// With a beta of 0, C is not read, NaN or not.
Value gemm(Op op) {
  const Value a = op.flag("transA") && op[0]->rank() > 1 ? transpose(op[0], -1, -2) : op[0];
  const Value b = kept_narrow(op, transpose(with_rank(op[1], 2), 0, op.flag("transB") ? 0 : 1));
  const double alpha = op.number("alpha", 1), beta = op.number("beta", 1);
  const Value c = beta == 0 ? nullptr : op.optional(2);
  if (alpha == 1 && beta == 1) return linear(a, b, c);
  const Value product = linear(a, b, nullptr);
  const auto wide = [](const Value& x) { return is_float(x->dtype) ? x : as_type(x, DType::F64); };
  const Term scaled = wide(product) * alpha;
  return build(c ? scaled + wide(broadcast_to(c, product->shape)) * beta : scaled, product->dtype);
}

Value normalized(Op op, NormKind kind) {
  op.check_precision("stash_type");
  return layer_norm(kind, op.x(), op.x()->rank() - op.axis(-1), op[1], op.optional(2), epsilon(op));
}

std::vector<Value> layer_normalization(Op op) {
  const Value y = normalized(op, NormKind::Standard);
  if (!op.wants(1) && !op.wants(2)) return {y};
  const Axes axes = axes_from(op.axis(-1), y->rank());
  const DType dtype = op.dtype("stash_type", DType::F32);
  const Value x = ir::cast(op.x(), ir::computed_as(y->dtype));
  return {y, ir::cast(reduce_over(Reduction::Mean, x, axes, true), dtype),
          build(call(Fn::Rsqrt, {Term(variance(x, axes, 0, true)) + epsilon(op)}), dtype)};
}

// `momentum` concerns training alone.
Value batch_normalization(Op op) {
  if (op.flag("training_mode") || op.node.outputs.size() > 1)
    refuse("it updates running statistics because the model is in training mode; export it after .eval()");
  return batch_norm(with_rank(op.x(), 2, true), op[3], op[4], op[1], op[2], epsilon(op));
}

int64_t fixed_channels(const Value& x) {
  const Size& channels = with_rank(x, 2, true)->shape[1];
  if (!channels.is_constant()) refuse("the number of channels, {}, must not vary; make it static", channels);
  return channels.constant();
}

// A scale and a shift for each group.
Value scaled_by_group(Op op, const Value& x, int64_t groups) {
  const auto spread = [&](const Value& vector) {
    return repeat_each(conform(vector, {groups}), 0, floor_div(size_of(x, 1), groups));
  };
  return group_norm(x, groups, spread(op[1]), spread(op[2]), epsilon(op));
}

// Exporters spell group norm as this over [batch, groups, rest]. Working on the image under that reshape
// keeps it channels-last.
Value instance_normalization(Op op) {
  const Value& x = op.x();
  const int64_t groups = fixed_channels(x);
  const Value image = x->is<ir::op::Reshape>() ? x->inputs[0] : x;
  const bool is_grouped =
      image->rank() >= 2 && image->shape[0] == x->shape[0] && divisible(image->shape[1], groups);
  return ir::reshape(scaled_by_group(op, is_grouped ? image : x, groups), x->shape);
}

Value group_normalization(Op op) {
  op.check_precision("stash_type");
  const int64_t groups = op.positive("num_groups");
  if (op.node.version < 21) return scaled_by_group(op, op.x(), groups);
  return group_norm(with_rank(op.x(), 2, true), groups, op[1], op[2], epsilon(op));
}

Value local_response_normalization(Op op) {
  const Value& x = with_rank(op.x(), 3, true);
  const int64_t size = op.positive("size");
  const Value squares = build(Term(x) * x, ir::computed_as(x->dtype));
  const Sliding sliding{{1, 1}, {1, 1}, {(size - 1) / 2, 0}, {size / 2, 0}};
  const Value mean = average_pool(unsqueeze(flatten(squares, 2, -1), 1), {size, 1}, sliding, false, true);
  const Term base = Term(ir::reshape(mean, x->shape)) * op.number("alpha", 1e-4) + op.number("bias", 1);
  return build(x / power(base, op.number("beta", 0.75)), x->dtype);
}

}  // namespace

Table layer_rows() {
  return {
      {"MatMul", "", multiply_matrices},
      {"Gemm", "alpha beta transA transB", gemm},
      {"Einsum", "equation", [](Op op) { return einsum(op.attribute("equation").text(), op.tensors()); }},
      {"LayerNormalization", "axis epsilon stash_type", layer_normalization},
      {"RMSNormalization", "axis epsilon stash_type",
       [](Op op) { return ir::cast(normalized(op, NormKind::Rms), op[1]->dtype); }},
      {"BatchNormalization", "epsilon momentum training_mode", batch_normalization},
      {"InstanceNormalization", "epsilon", instance_normalization},
      {"GroupNormalization", "epsilon num_groups stash_type", group_normalization},
      {"LRN", "alpha beta bias size", local_response_normalization},
  };
}

}  // namespace ingot::importer::onnx
