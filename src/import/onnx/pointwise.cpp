#include "import/onnx/table.h"

namespace ingot::importer::onnx {
namespace {

// ONNX has no promotion: a function of floats that is given integers gives integers.
auto unary(Fn fn) {
  return [fn](Op op) { return build(call(fn, {op.x()}), op.x()->dtype); };
}

auto binary(Fn fn) {
  return [fn](Op op) { return call(fn, {op[0], op[1]}); };
}

Fn same_named(Op op) {
  std::string name = op.node.type;
  name[0] = static_cast<char>(std::tolower(name[0]));
  return ir::fn_named(name);
}

Value combined(Op op, Fn fn, DType dtype) {
  Value result = op.x();
  for (int i = 1; i < std::ssize(op.node.inputs); ++i) result = build(call(fn, {result, op[i]}), dtype);
  return result;
}

auto variadic(Fn fn) {
  return [fn](Op op) { return combined(op, fn, op.x()->dtype); };
}

Value mean(Op op) {
  const Term sum = combined(op, Fn::Add, ir::computed_as(op.x()->dtype));
  return build(sum / Size(std::ssize(op.node.inputs)), op.x()->dtype);
}

Value raise(Op op) {
  const DType dtype = op.x()->dtype;
  const std::optional<Number> known = op.known(1);
  if (const auto exponent = known ? as_constant(*known) : std::nullopt; exponent && is_float(dtype))
    return broadcast_to(build(power(op.x(), *exponent)), common_shape(op.x()->shape, op[1]->shape));
  DType wide = is_float(op[1]->dtype) ? DType::F64 : DType::I64;
  if (is_float(dtype)) wide = ir::computed_as(dtype);
  return build(call(Fn::Pow, {as_type(op.x(), wide), as_type(op[1], wide)}), dtype);
}

Value cast_to(Op op, DType dtype) {
  op.check_saturation(dtype);
  return ir::cast(op.x(), dtype);
}

Term clip(Op op) {
  const Term raised = op.has(1) ? maximum(op.x(), op[1]) : op.x();
  return op.has(2) ? minimum(raised, op[2]) : raised;
}

Term is_infinite(Op op) {
  const auto detects = [&](std::string_view name, double value) {
    return call(Fn::And, {is_equal(op.x(), value), Term::boolean(op.flag(name, true))});
  };
  return call(Fn::Or, {detects("detect_negative", -kInfinity), detects("detect_positive", kInfinity)});
}

Term gelu(Op op) {
  return op.choice("approximate", {"none", "tanh"}) == "tanh" ? gelu_tanh(op.x()) : call(Fn::Gelu, {op.x()});
}

Term swish(Op op) { return op.x() * sigmoid(Term(op.x()) * op.number("alpha", 1)); }

// From 40 on it equals its argument even in fp64.
Term soft_plus(Op op) { return softplus(op.x(), 1, 40); }

Term hard_sigmoid_of(Op op) { return hard_sigmoid(op.x(), op.number("alpha", 0.2), op.number("beta", 0.5)); }

Value shrink(Op op) {
  const Term x = op.x();
  const double bias = op.number("bias", 0), limit = op.number("lambd", 0.5);
  return build(where(is_less(x, -limit), x + bias, where(is_less(limit, x), x - bias, 0)), x.dtype());
}

std::vector<Value> dropout(Op op) {
  if (op.has(2) && op.integer(2) != 0 && (!op.has(1) || op.number(1) != 0))
    refuse("dropout is active because the model is in training mode; export it after .eval()");
  return {op.x(), ir::full(op.x()->shape, Size(1), DType::Bool)};
}

}  // namespace

Table pointwise_rows() {
  return {
      {"Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Log Log1p Neg Round Sin Sinh "
       "Sqrt Tan Not Sigmoid Tanh",
       "", [](Op op) { return unary(same_named(op))(op); }},
      {"Reciprocal", "", [](Op op) { return 1 / Term(op.x()); }},
      {"Sign", "", [](Op op) { return where(is_unequal(op.x(), op.x()), op.x(), sign(op.x())); }},

      {"Add Sub Mul Div Equal Less And Or Xor", "", [](Op op) { return binary(same_named(op))(op); }},
      {"Mod", "fmod", [](Op op) { return binary(op.flag("fmod") ? Fn::Fmod : Fn::Remainder)(op); }},
      {"Pow", "", raise},
      {"Min", "", variadic(Fn::Min)},
      {"Max", "", variadic(Fn::Max)},
      {"Sum", "", variadic(Fn::Add)},
      {"Mean", "", mean},
      {"Clip", "", clip},

      {"LessOrEqual", "", binary(Fn::LessEqual)},
      {"Greater", "", [](Op op) { return is_less(op[1], op[0]); }},
      {"GreaterOrEqual", "", [](Op op) { return is_at_most(op[1], op[0]); }},
      {"IsNaN", "", [](Op op) { return is_unequal(op.x(), op.x()); }},
      {"IsInf", "detect_negative detect_positive", is_infinite},
      {"BitwiseNot", "", unary(Fn::Not)},
      {"BitwiseAnd", "", binary(Fn::And)},
      {"BitwiseOr", "", binary(Fn::Or)},
      {"BitwiseXor", "", binary(Fn::Xor)},
      {"BitShift", "direction",
       [](Op op) {
         return shifted(op[0], op[1], op.choice("direction", {"LEFT", "RIGHT"}) == "LEFT");
       }},
      {"Where", "", [](Op op) { return where(op[0], op[1], op[2]); }},

      {"Relu", "", [](Op op) { return maximum(op.x(), 0); }},
      {"LeakyRelu", "alpha", [](Op op) { return leaky_relu(op.x(), op.number("alpha", 0.01)); }},
      {"PRelu", "", [](Op op) { return leaky_relu(op.x(), broadcast_to(op[1], op.x()->shape)); }},
      {"ThresholdedRelu", "alpha",
       [](Op op) { return where(is_less(op.number("alpha", 1), op.x()), op.x(), 0); }},
      {"Elu", "alpha", [](Op op) { return elu(op.x(), op.number("alpha", 1), 1, 1); }},
      {"Celu", "alpha",
       [](Op op) { return elu(op.x(), op.number("alpha", 1), 1, 1 / op.number("alpha", 1)); }},
      {"Selu", "alpha gamma",
       [](Op op) {
         return elu(op.x(), op.number("alpha", 1.67326319F), op.number("gamma", 1.05070102F), 1);
       }},
      {"Gelu", "approximate", gelu},
      {"GeGLU", "approximate", [](Op op) { return gelu(op) * conform(op[1], op.x()->shape); }},
      {"Swish", "alpha", swish},
      {"SwiGLU", "alpha", [](Op op) { return swish(op) * conform(op[1], op.x()->shape); }},
      {"HardSigmoid", "alpha beta", hard_sigmoid_of},
      {"HardSwish", "", [](Op op) { return op.x() * hard_sigmoid(op.x(), 1.0 / 6); }},
      {"Mish", "", [](Op op) { return op.x() * call(Fn::Tanh, {soft_plus(op)}); }},
      {"Softplus", "", soft_plus},
      {"Softsign", "", [](Op op) { return op.x() / (call(Fn::Abs, {op.x()}) + 1); }},
      {"Shrink", "bias lambd", shrink},

      // `round_mode` concerns float8e8m0 alone, and `seed` training.
      {"Cast", "to saturate round_mode", [](Op op) { return cast_to(op, dtype_of(op.integer("to", 0))); }},
      {"CastLike", "saturate round_mode", [](Op op) { return cast_to(op, op[1]->dtype); }},
      {"Dropout", "ratio seed", dropout},
      {"Identity", "", [](Op op) { return op.input(0); }},
  };
}

}  // namespace ingot::importer::onnx
