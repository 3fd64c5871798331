#include <cmath>
#include <numbers>

#include "import/aten/table.h"

namespace ingot::importer {
namespace {

Term a(Op op) { return op[0].term(); }
Term b(Op op) { return op[1].term(); }
Term c(Op op) { return op[2].term(); }

template <Fn fn>
constexpr auto kUnary = [](Op op) { return call(fn, {a(op)}); };
template <Fn fn>
constexpr auto kBinary = [](Op op) {
  return call(fn, {a(op), b(op)});
};
template <Fn fn>
constexpr auto kLogical = [](Op op) {
  return call(fn, {as_type(a(op), DType::Bool), as_type(b(op), DType::Bool)});
};

// "aten.exp.default" and "aten.exp_.default" are the instruction "exp".
Term same_named(Op op) {
  return call(ir::fn_named(op.name.substr(5, op.name.find_first_of("._", 5) - 5)), {a(op)});
}

// `base` plus or minus `other` times a factor that is usually 1.
Term add_scaled(Fn fn, const Term& base, const Term& other, const Argument& factor) {
  if (factor.is_none() || (!factor.is<Value>() && factor.number() == 1)) return call(fn, {base, other});
  return call(fn, {base, as_type(other, call(fn, {base, other}).dtype()) * factor.term()});
}

Term divide(Op op) {
  const Argument& mode = op["rounding_mode"];
  if (mode.is_none()) return a(op) / b(op);
  if (mode.text() == "floor") return call(Fn::FloorDiv, {a(op), b(op)});
  const Term quotient = call(Fn::Div, {a(op), b(op)});
  return is_float(quotient.dtype()) ? call(Fn::Trunc, {quotient}) : quotient;
}

Term raise(Op op) {
  Term general = call(Fn::Pow, {a(op), b(op)});
  const bool constant = op[1].is<double>() || (op[1].is<Size>() && op[1].size().is_constant());
  return constant && is_float(general.dtype()) ? power(to_float(a(op)), op[1].number()) : general;
}

// A bound that a narrow integer cannot hold must not wrap around.
Term bound_for(const Term& x, const Argument& bound) {
  const DType dtype = x.dtype();
  if (!bound.is<Size>() || !is_integer(dtype) || dtype == DType::I64) return bound.term();
  return min(max(bound.size(), min_integer(dtype)), max_integer(dtype));
}

Term clamp(Term x, const Argument& low, const Argument& high) {
  if (!low.is_none()) x = maximum(x, bound_for(x, low));
  return high.is_none() ? x : minimum(x, bound_for(x, high));
}

// From the nearer end, so that a weight of 1 gives that end exactly.
Term lerp(Op op) {
  const Term step = b(op) - a(op), weight = c(op);
  const Term from_start = a(op) + step * weight, from_end = b(op) - step * (1 - weight);
  if (op[2].is<double>()) return std::abs(op[2].number()) < 0.5 ? from_start : from_end;
  return where(is_less(call(Fn::Abs, {weight}), 0.5), from_start, from_end);
}

double largest_finite(DType dtype) {
  const TypeTraits& type = traits_of(dtype);
  return std::ldexp(2 - std::ldexp(1.0, 1 - type.digits), type.max_exponent());
}

Term nan_to_num(Op op) {
  Term x = a(op);
  if (!is_float(x.dtype())) return x;
  const double largest = largest_finite(x.dtype());
  const Term below = where(is_equal(x, -kInfinity), op["neginf"].optional_number().value_or(-largest), x);
  const Term above = where(is_equal(x, kInfinity), op["posinf"].optional_number().value_or(largest), below);
  return where(is_unequal(x, x), op["nan"].optional_number().value_or(0), above);
}

Term magnitude(Op op) { return call(Fn::Abs, {to_float(a(op))}); }

Term log_sigmoid(Op op) { return minimum(a(op), 0) - call(Fn::Log1p, {call(Fn::Exp, {-magnitude(op)})}); }

Term prelu(Op op) {
  const Value& slope = op[1].tensor();
  return leaky_relu(a(op), op.x()->rank() < 2 ? ir::reshape(slope, {}) : along(slope, 1, op.x()->rank()));
}

Term glu(Op op) {
  const Size half = floor_div(size_of(op.x(), op["dim"].axis()), 2);
  const std::vector<Value> halves = split(op.x(), op["dim"].axis(), {half, half});
  return halves[0] * sigmoid(halves[1]);
}

Value dropout(Op op) {
  if ((op["train"].is_none() || op["train"].flag()) && op["p"].number() > 0) {
    refuse("dropout is active because the module is in training mode; call .eval() on it");
  }
  return op.x();
}

}  // namespace

Table pointwise_rows() {
  return {
      {"abs floor ceil round trunc exp expm1 log log1p sqrt rsqrt sin cos tanh erf sigmoid tan sinh cosh "
       "erfc lgamma",
       same_named},
      {"neg negative", kUnary<Fn::Neg>},
      {"sign sgn", [](Op op) { return sign(a(op)); }},
      {"square",
       [](Op op) { return a(op) * (op.x()->dtype == DType::Bool ? as_type(a(op), DType::I64) : a(op)); }},
      {"reciprocal", [](Op op) { return 1 / a(op); }},
      {"exp2",
       [](Op op) {
         return call(Fn::Pow, {2.0, a(op)});
       }},
      {"log2", [](Op op) { return call(Fn::Log, {a(op)}) * std::numbers::log2e; }},
      {"log10", [](Op op) { return call(Fn::Log, {a(op)}) * std::numbers::log10e; }},
      {"asin arcsin", kUnary<Fn::Asin>},
      {"acos arccos", kUnary<Fn::Acos>},
      {"atan arctan", kUnary<Fn::Atan>},
      {"asinh arcsinh", kUnary<Fn::Asinh>},
      {"acosh arccosh", kUnary<Fn::Acosh>},
      {"atanh arctanh", kUnary<Fn::Atanh>},
      {"atan2 arctan2", kBinary<Fn::Atan2>},

      {"add.Tensor add.Scalar", [](Op op) { return add_scaled(Fn::Add, a(op), b(op), op["alpha"]); }},
      {"sub.Tensor sub.Scalar", [](Op op) { return add_scaled(Fn::Sub, a(op), b(op), op["alpha"]); }},
      {"rsub.Tensor rsub.Scalar", [](Op op) { return add_scaled(Fn::Sub, b(op), a(op), op["alpha"]); }},
      {"addcmul", [](Op op) { return add_scaled(Fn::Add, a(op), b(op) * c(op), op["value"]); }},
      {"addcdiv", [](Op op) { return add_scaled(Fn::Add, a(op), b(op) / c(op), op["value"]); }},
      {"mul.Tensor mul.Scalar", kBinary<Fn::Mul>},
      {"div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor", divide},
      {"floor_divide floor_divide.Scalar", kBinary<Fn::FloorDiv>},
      {"fmod.Tensor fmod.Scalar", kBinary<Fn::Fmod>},
      {"remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", kBinary<Fn::Remainder>},
      {"pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", raise},
      {"minimum min.other", kBinary<Fn::Min>},
      {"maximum max.other", kBinary<Fn::Max>},
      {"clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor clip clip.Tensor",
       [](Op op) { return clamp(a(op), op["min"], op["max"]); }},
      {"lerp.Scalar lerp.Tensor", lerp},

      {"eq.Tensor eq.Scalar", kBinary<Fn::Equal>},
      {"ne.Tensor ne.Scalar", kBinary<Fn::NotEqual>},
      {"lt.Tensor lt.Scalar", kBinary<Fn::Less>},
      {"le.Tensor le.Scalar", kBinary<Fn::LessEqual>},
      {"gt.Tensor gt.Scalar", [](Op op) { return is_less(b(op), a(op)); }},
      {"ge.Tensor ge.Scalar", [](Op op) { return is_at_most(b(op), a(op)); }},
      {"isnan", [](Op op) { return is_unequal(a(op), a(op)); }},
      {"isinf", [](Op op) { return is_equal(magnitude(op), kInfinity); }},
      {"isfinite", [](Op op) { return is_less(magnitude(op), kInfinity); }},
      {"bitwise_not", kUnary<Fn::Not>},
      {"bitwise_and.Tensor bitwise_and.Scalar __and__.Tensor __and__.Scalar", kBinary<Fn::And>},
      {"bitwise_or.Tensor bitwise_or.Scalar __or__.Tensor __or__.Scalar", kBinary<Fn::Or>},
      {"bitwise_xor.Tensor bitwise_xor.Scalar __xor__.Tensor __xor__.Scalar", kBinary<Fn::Xor>},
      {"bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar bitwise_left_shift.Scalar_Tensor "
       "__lshift__.Tensor __lshift__.Scalar",
       [](Op op) { return shifted(a(op), b(op), true); }},
      {"bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar bitwise_right_shift.Scalar_Tensor "
       "__rshift__.Tensor __rshift__.Scalar",
       [](Op op) { return shifted(a(op), b(op), false); }},
      {"logical_not", [](Op op) { return call(Fn::Not, {as_type(a(op), DType::Bool)}); }},
      {"logical_and", kLogical<Fn::And>},
      {"logical_or", kLogical<Fn::Or>},
      {"logical_xor", kLogical<Fn::Xor>},
      {"where.self where.Scalar where.ScalarSelf where.ScalarOther",
       [](Op op) { return where(a(op), b(op), c(op)); }},
      {"masked_fill.Scalar masked_fill.Tensor",
       [](Op op) {
         const DType dtype = op.x()->dtype;
         return build(where(b(op), is_float(dtype) ? c(op) : as_type(c(op), dtype), a(op)), dtype);
       }},
      {"nan_to_num", nan_to_num},

      {"relu", [](Op op) { return maximum(a(op), 0); }},
      {"relu6", [](Op op) { return minimum(maximum(a(op), 0), 6); }},
      {"hardtanh", [](Op op) { return build(clamp(a(op), op[1], op[2]), op.x()->dtype); }},
      {"threshold",
       [](Op op) { return build(where(is_at_most(a(op), b(op)), c(op), a(op)), op.x()->dtype); }},
      {"leaky_relu", [](Op op) { return leaky_relu(a(op), b(op)); }},
      {"prelu", prelu},
      {"gelu",
       [](Op op) { return op["approximate"].text() == "tanh" ? gelu_tanh(a(op)) : call(Fn::Gelu, {a(op)}); }},
      {"silu", [](Op op) { return silu(a(op)); }},
      {"mish", [](Op op) { return a(op) * call(Fn::Tanh, {softplus(a(op), 1, 20)}); }},
      {"hardsigmoid", [](Op op) { return hard_sigmoid(a(op), 1.0 / 6); }},
      {"hardswish", [](Op op) { return a(op) * hard_sigmoid(a(op), 1.0 / 6); }},
      {"elu", [](Op op) { return elu(a(op), op[1].number(), op[2].number(), op[3].number()); }},
      {"celu", [](Op op) { return elu(a(op), op[1].number(), 1, 1 / op[1].number()); }},
      {"selu", [](Op op) { return elu(a(op), 1.6732632423543772, 1.0507009873554805, 1); }},
      {"softplus", [](Op op) { return softplus(a(op), op["beta"].number(), op["threshold"].number()); }},
      {"log_sigmoid", log_sigmoid},
      {"glu", glu},

      {"alias clone contiguous detach lift_fresh lift_fresh_copy resolve_conj resolve_neg positive",
       [](Op op) { return op.x(); }},
      {"dropout feature_dropout alpha_dropout feature_alpha_dropout", dropout},
      {"native_dropout",
       [](Op op) {
         return std::vector<Value>{dropout(op), nullptr};
       }},
      {"_assert_async _assert_async.msg",
       [](Op op) {
         const std::string message = op[1].is_none() ? "an assertion of the model fails" : op[1].text();
         return Scope::graph().checks.emplace_back(ir::checked(ir::cast(op.x(), DType::Bool), message));
       }},
      {"to.dtype to.device to.dtype_layout _to_copy",
       [](Op op) { return ir::cast(op.x(), op["dtype"].dtype_or(op.x()->dtype)); }},
      {"type_as to.other", [](Op op) { return ir::cast(op.x(), op[1].tensor()->dtype); }},
      {"copy", [](Op op) { return broadcast_to(ir::cast(op[1].tensor(), op.x()->dtype), op.x()->shape); }},
  };
}

}  // namespace ingot::importer
