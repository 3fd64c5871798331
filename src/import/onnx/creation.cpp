// Tensors made from numbers and sizes.
#include <algorithm>
#include <numbers>

#include "import/onnx/table.h"

namespace ingot::importer::onnx {
namespace {

Value constant(Op op) {
  if (op.node.attributes.size() != 1) refuse("it must have one value, not {}", op.node.attributes.size());
  if (op.has("value")) return op.attribute("value").tensor();
  if (op.has("value_int")) return ir::full({}, op.attribute("value_int").size(), DType::I64);
  if (op.has("value_ints")) return integer_vector(op.attribute("value_ints").sizes());
  if (op.has("value_float")) return ir::full({}, op.number("value_float", 0), DType::F32);
  std::vector<Value> parts{ir::full({0}, 0.0, DType::F32)};
  for (const Argument& each : op.attribute("value_floats").list())
    parts.push_back(ir::full({1}, each.number(), DType::F32));
  return concatenate(parts, 0);
}

Value constant_of_shape(Op op) {
  const Shape shape = not_negative(op.sizes(0));
  if (!op.has("value")) return ir::full(shape, 0.0, DType::F32);
  return ir::broadcast(reshape_to(op.attribute("value").tensor(), {}), shape);
}

Value shape_of(Op op) {
  const Shape& shape = op.x()->shape;
  const auto bound = [&](std::string_view name, int64_t fallback) {
    const int64_t axis = op.integer(name, fallback);
    return shape.begin() + std::clamp<int64_t>(axis < 0 ? axis + op.x()->rank() : axis, 0, op.x()->rank());
  };
  return integer_vector({bound("start", 0), std::max(bound("start", 0), bound("end", op.x()->rank()))});
}

Value range(Op op) {
  if (is_float(op.x()->dtype)) op.check_precision("stash_type");
  for (int i = 0; i < 3; ++i) {
    const Elements elements = op.elements(i);
    if (elements.size() == 1 && !as_whole(elements[0]))
      return arange(op.number(0), op.number(1), op.number(2), op.x()->dtype);
  }
  return arange(op.size(0), op.size(1), op.size(2), op.x()->dtype);
}

Value eye_like(Op op) {
  const Value& x = with_rank(op.x(), 2);
  return build(is_equal(Term(positions(x, 0)) + Size(op.integer("k", 0)), positions(x, 1)),
               op.dtype("dtype", x->dtype));
}

// a - b cos(t) + c cos(2t), over one period of t.
Value cosine_window(Op op, double a, double b, double c) {
  const DType dtype = op.dtype("output_datatype", DType::F32);
  const Size size = op.size(0), period = op.flag("periodic", true) ? size : size - 1;
  const Term angle = as_type(ir::iota(size), DType::F64) * (2 * std::numbers::pi) / period;
  return build(a - call(Fn::Cos, {angle}) * b + call(Fn::Cos, {angle * 2}) * c, dtype);
}

Value hamming_window(Op op) {
  if (op.node.version < 29) return cosine_window(op, 25.0 / 46, 21.0 / 46, 0);
  return cosine_window(op, op.number("alpha", 0.54), op.number("beta", 0.46), 0);
}

}  // namespace

Table creation_rows() {
  return {
      {"Constant", "value value_float value_floats value_int value_ints", constant},
      {"ConstantOfShape", "value", constant_of_shape},
      {"Shape", "start end", shape_of},
      {"Size", "", [](Op op) { return ir::full({}, product(op.x()->shape), DType::I64); }},
      {"Range", "stash_type", range},
      {"EyeLike", "dtype k", eye_like},
      {"HannWindow", "periodic output_datatype", [](Op op) { return cosine_window(op, 0.5, 0.5, 0); }},
      {"HammingWindow", "periodic output_datatype alpha beta", hamming_window},
      {"BlackmanWindow", "periodic output_datatype",
       [](Op op) { return cosine_window(op, 0.42, 0.5, 0.08); }},
  };
}

}  // namespace ingot::importer::onnx
