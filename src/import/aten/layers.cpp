// Products, convolution, pooling and norms.

#include "import/aten/table.h"

namespace ingot::importer {
namespace {

Value weight(Op op) { return op["weight"].tensor_or_null(); }
Value bias(Op op) { return op["bias"].tensor_or_null(); }
double epsilon(Op op) { return op["eps"].number(); }

// beta * self + alpha * (a @ b). With a beta of 0, PyTorch does not read self, NaN or not.
Value add_product(Op op) {
  const Value product = matrix_product(op[1].tensor(), op[2].tensor());
  const DType dtype = product->dtype;
  // For integers it truncates the factors.
  const auto times = [&](const Term& x, const Argument& factor) {
    if (factor.number() == 1) return x;
    return x * (is_float(dtype) ? factor.term() : as_type(factor.term(), dtype));
  };
  const Term scaled = times(product, op["alpha"]);
  if (op["beta"].number() == 0) return build(scaled, dtype);
  return build(scaled + times(broadcast_to(op.x(), product->shape), op["beta"]), dtype);
}

// On a GPU, recurrent cells trace to fused operators. This gives one gate of a side, with its bias.
Term cell_gate(Op op, const std::string& side, int index) {
  const Size& width = op[2].tensor()->shape.at(1);
  const Term gate = narrow(op[side + "_gates"].tensor(), 1, index * width, width);
  const Value shift = op[side + "_bias"].tensor_or_null();
  return shift ? gate + narrow(shift, 0, index * width, width) : gate;
}

Term both_gates(Op op, int index) { return cell_gate(op, "input", index) + cell_gate(op, "hidden", index); }

std::vector<Value> gru_cell(Op op) {
  const Term reset = call(Fn::Sigmoid, {both_gates(op, 0)}), update = call(Fn::Sigmoid, {both_gates(op, 1)});
  const Term fresh = call(Fn::Tanh, {cell_gate(op, "input", 2) + reset * cell_gate(op, "hidden", 2)});
  return {build(fresh + update * (op["hx"].tensor() - fresh)), nullptr};
}

std::vector<Value> lstm_cell(Op op) {
  const auto opening = [&](int index) { return call(Fn::Sigmoid, {both_gates(op, index)}); };
  const Value cell = build(opening(1) * op["cx"].tensor() + opening(0) * call(Fn::Tanh, {both_gates(op, 2)}));
  return {build(opening(3) * call(Fn::Tanh, {cell})), cell, nullptr};
}

Value scaled_dot_product_attention(Op op) {
  if (op["dropout_p"].number() > 0) refuse("attention has dropout; call .eval() on the module");
  return scaled_attention(op.x(), op["key"].tensor(), op["value"].tensor(), op["attn_mask"].tensor_or_null(),
                          op["is_causal"].flag(), op["scale"].optional_number());
}

// An argument that has a value for each side, one for all, or none.
Integers per_side(const Argument& argument, size_t sides, const Integers& fallback = {}) {
  Integers values = argument.integers();
  if (values.empty()) values = fallback;
  if (values.size() == 1) values.resize(sides, values[0]);
  if (values.size() != sides) refuse("expected a value for each of {} sides, not {}", sides, values);
  return values;
}

Value convolve(Op op) {
  const Value filter = weight(op);
  const size_t sides = filter->shape.size() - 2;
  const Argument& padding = op["padding"];
  const Integers amounts = padding.is<std::string>() ? Integers(sides) : per_side(padding, sides);
  Sliding sliding{per_side(op["stride"], sides), per_side(op["dilation"], sides), amounts, amounts};
  for (size_t i = 0; i < sides && padding.is<std::string>() && padding.text() == "same"; ++i) {
    const int64_t total = (filter->shape[2 + i].constant() - 1) * sliding.dilation[i];
    sliding.pad_before[i] = total / 2;
    sliding.pad_after[i] = total - total / 2;
  }
  if (op["transposed"].flag() || op.name.find("transpose") != std::string::npos) {
    const Integers added = per_side(op["output_padding"], sides);
    for (size_t i = 0; i < sides; ++i) sliding.pad_after[i] -= added[i];
    return transposed_convolution(op.x(), filter, bias(op), sliding, op["groups"].integer());
  }
  return convolution(op.x(), filter, bias(op), sliding, op["groups"].integer());
}

// The size and the sliding of a pooling whose name has its number of sides, as in "max_pool2d".
std::pair<Integers, Sliding> pooling_window(Op op) {
  const size_t sides = op.name.at(op.name.find_first_of("123")) - '0';
  const Integers size = per_side(op["kernel_size"], sides), padding = per_side(op["padding"], sides);
  return {size,
          {per_side(op["stride"], sides, size), per_side(op["dilation"], sides, {1}), padding, padding}};
}

std::vector<Value> peaks_and_positions(Op op) {
  const auto [size, sliding] = pooling_window(op);
  return {max_pool(op.x(), size, sliding, op["ceil_mode"].flag()),
          max_pool_positions(op.x(), size, sliding, op["ceil_mode"].flag())};
}

Value pool(Op op, Reduction kind) {
  const auto [size, sliding] = pooling_window(op);
  if (kind == Reduction::Max) return max_pool(op.x(), size, sliding, op["ceil_mode"].flag());
  const Argument& divisor = op["divisor_override"];
  return average_pool(op.x(), size, sliding, op["ceil_mode"].flag(), op["count_include_pad"].flag(),
                      divisor.is_none() ? std::nullopt : std::optional(divisor.integer()));
}

Value layer_norm(Op op, NormKind kind, double eps) {
  const auto axes = static_cast<int>(op["normalized_shape"].list().size());
  return importer::layer_norm(kind, op.x(), axes, weight(op), bias(op), eps);
}

Value rms_norm(Op op) {
  const double machine = op.x()->dtype == DType::F64 ? std::numeric_limits<double>::epsilon()
                                                     : std::numeric_limits<float>::epsilon();
  return layer_norm(op, NormKind::Rms, op["eps"].optional_number().value_or(machine));
}

Value batch_norm(Op op) {
  const Value mean = op["running_mean"].tensor_or_null(), variance = op["running_var"].tensor_or_null();
  if (mean && (op["training"].flag() || op["use_input_stats"].flag())) {
    refuse("it updates running statistics because the module is in training mode; call .eval() on it");
  }
  return importer::batch_norm(op.x(), mean, variance, weight(op), bias(op), epsilon(op));
}

Value instance_norm(Op op) {
  if (!op["running_mean"].is_none()) return batch_norm(op);
  return group_norm(op.x(), size_of(op.x(), 1).constant(), weight(op), bias(op), epsilon(op));
}

// For the operators that also give what a backward pass would need.
std::vector<Value> only_first(const Value& y) { return {y, nullptr, nullptr}; }

}  // namespace

Table layer_rows() {
  return {
      {"linear", [](Op op) { return linear(op.x(), weight(op), bias(op)); }},
      {"matmul mm bmm mv dot", [](Op op) { return matrix_product(op.x(), op[1].tensor()); }},
      {"_scaled_mm",
       [](Op op) {
         if (!op["scale_result"].is_none())
           refuse("scale_result is not supported; scale the result yourself");
         return scaled_product(op.x(), op[1].tensor(), op["scale_a"].tensor(), op["scale_b"].tensor(),
                               bias(op), op["out_dtype"].dtype_or(op.x()->dtype));
       }},
      {"addmm baddbmm addmv", add_product},
      {"outer", [](Op op) { return Term(unsqueeze(op.x(), 1)) * op[1].term(); }},
      {"_cdist_forward",
       [](Op op) {
         const Value differences = build(Term(unsqueeze(op.x(), -2)) - unsqueeze(op[1].tensor(), -3),
                                         ir::computed_as(op.x()->dtype));
         return ir::cast(vector_norm(differences, op["p"].number(), {-1}, false), op.x()->dtype);
       }},
      {"_thnn_fused_gru_cell", gru_cell},
      {"_thnn_fused_lstm_cell", lstm_cell},
      {"scaled_dot_product_attention", scaled_dot_product_attention},
      // PyTorch's decomposition of this gives the attention weights in place of their logsumexp.
      {"_scaled_dot_product_flash_attention_for_cpu",
       [](Op op) { return only_first(scaled_dot_product_attention(op)); }},

      {"conv1d conv1d.padding conv2d conv2d.padding conv3d conv3d.padding convolution "
       "conv_transpose1d conv_transpose2d.input conv_transpose3d.input",
       convolve},
      {"max_pool1d max_pool2d max_pool3d", [](Op op) { return pool(op, Reduction::Max); }},
      {"max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices", peaks_and_positions},
      {"avg_pool1d avg_pool2d avg_pool3d", [](Op op) { return pool(op, Reduction::Mean); }},
      {"adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_avg_pool3d "
       "_adaptive_avg_pool3d",
       [](Op op) { return adaptive_pool(Reduction::Mean, op.x(), op[1].sizes()); }},
      {"adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d",
       [](Op op) { return only_first(adaptive_pool(Reduction::Max, op.x(), op[1].sizes())); }},

      {"layer_norm", [](Op op) { return layer_norm(op, NormKind::Standard, epsilon(op)); }},
      {"native_layer_norm",
       [](Op op) { return only_first(layer_norm(op, NormKind::Standard, epsilon(op))); }},
      {"rms_norm", rms_norm},
      {"group_norm",
       [](Op op) {
         return group_norm(op.x(), op["num_groups"].integer(), weight(op), bias(op), epsilon(op));
       }},
      {"native_group_norm",
       [](Op op) {
         return only_first(group_norm(op.x(), op["group"].integer(), weight(op), bias(op), epsilon(op)));
       }},
      {"batch_norm", batch_norm},
      {"native_batch_norm _native_batch_norm_legit_no_training _native_batch_norm_legit.no_stats",
       [](Op op) { return only_first(batch_norm(op)); }},
      {"instance_norm", instance_norm},
  };
}

}  // namespace ingot::importer
