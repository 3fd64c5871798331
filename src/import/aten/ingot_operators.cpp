// Ingot's own operators: those that it declares to PyTorch, and those that its front ends use.
#include <algorithm>
#include <map>

#include "import/aten/table.h"

namespace ingot::importer {
namespace {

Value attention(Op op) {
  const AttentionOptions options{{op["before"].integer(), op["after"].integer(), op["from_end"].flag()},
                                 op["mask"].tensor_or_null(),
                                 op["bias"].tensor_or_null(),
                                 op["scale"].optional_number(),
                                 op["softcap"].optional_number(),
                                 op["layout"].tensor_or_null(),
                                 op["block_size"].integer()};
  const Value &q = op["q"].tensor(), &k = op["k"].tensor(), &v = op["v"].tensor();
  if (op["offsets"].is_none()) return dense_attention(q, k, v, options);
  return packed_attention(
      q, k, v, {op["offsets"].tensor(), op["kv_offsets"].tensor_or_null(), op["max_length"].optional_size()},
      options);
}

Value pool(Op op) {
  static const std::map<std::string, Reduction> kKinds{
      {"sum", Reduction::Sum}, {"mean", Reduction::Mean}, {"min", Reduction::Min}, {"max", Reduction::Max}};
  const auto kind = kKinds.find(op["reduction"].text());
  if (kind == kKinds.end())
    refuse("the reduction is '{}'; give 'sum', 'mean', 'min' or 'max'", op["reduction"].text());
  return pool_sequences(kind->second, op["values"].tensor(), op["offsets"].tensor());
}

Value custom_pointwise(Op op) {
  std::vector<Value> operands = op["inputs"].tensors();
  if (operands.empty()) refuse("a pointwise operator needs at least one tensor");
  Shape shape;
  for (const Value& operand : operands) shape = common_shape(shape, operand->shape);
  ir::Expr expr;
  std::vector<int> arguments;
  for (Value& operand : operands) {
    arguments.push_back(expr.operand(static_cast<int>(arguments.size()), operand->dtype));
    operand = broadcast_to(operand, shape);
  }
  expr.instructions[expr.apply(Fn::Custom, op["dtype"].dtype_or(operands[0]->dtype), arguments)].code =
      op["code"].text();
  return ir::pointwise(std::move(expr), std::move(operands));
}

Value custom_kernel(Op op) {
  const auto count = [&](const char* name) {
    return static_cast<int>(std::clamp<int64_t>(op[name].integer(), -1, INT32_MAX));
  };
  return ir::make_node({.op = ir::op::Custom{op["name"].text(), op["code"].text(), op["blocks"].size(),
                                             count("threads"), count("shared_bytes")},
                        .inputs = op["inputs"].tensors(),
                        .dtype = op["dtype"].dtype_or(DType::F32),
                        .shape = op["shape"].sizes()});
}

}  // namespace

Table ingot_rows() {
  return {
      {"attention", attention},
      {"to_padded",
       [](Op op) {
         return to_padded(op["values"].tensor(), op["offsets"].tensor(), op["length"].size(),
                          op["padding"].number());
       }},
      {"from_padded",
       [](Op op) { return from_padded(op["padded"].tensor(), op["offsets"].tensor(), op["tokens"].size()); }},
      {"pool", pool},
      {"dequantize",
       [](Op op) {
         return dequantized_weight(op["levels"].tensor(), op["scales"].tensor(),
                                   op["zero_points"].tensor_or_null(), op["bits"].integer(),
                                   op["dtype"].dtype_or(DType::F32));
       }},
      {"batched_nms", kept_boxes},
      {"multilevel_roi_align", align_rois_on_levels},
      {"custom_pointwise", custom_pointwise},
      {"custom_kernel", custom_kernel},
  };
}

}  // namespace ingot::importer
