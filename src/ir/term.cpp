#include "ir/term.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

namespace ingot::ir {
namespace {

// A term of lower standing changes the type of a result only if it is of a higher kind.
enum class Standing { Number, RankZero, Tensor };

int kind_of(DType dtype) { return is_float(dtype) ? 2 : is_integer(dtype) ? 1 : 0; }

// Whether F16 and BF16 both hold it.
bool is_exact_in_halves(const Scalar& scalar) {
  if (const auto* size = std::get_if<Size>(&scalar)) return size->min() >= -256 && size->max() <= 256;
  const double number = std::get<double>(scalar);
  return !std::isfinite(number) || (std::abs(number) <= 16 && number * 16 == std::floor(number * 16));
}

}  // namespace

struct Term::Data {
  Fn fn;
  DType dtype;
  Standing standing;
  std::vector<Term> arguments;
  Value operand;
  Scalar scalar;
};

struct TermAlgebra {
  static Term make(Fn fn, DType dtype, std::vector<Term> arguments) {
    Standing standing = Standing::Number;
    for (const Term& argument : arguments) standing = std::max(standing, argument.data_->standing);
    return Term({fn, dtype, standing, std::move(arguments)});
  }

  static DType result_type(const std::vector<Term>& terms) {
    DType result = DType::Bool;
    for (const Standing standing : {Standing::Tensor, Standing::RankZero, Standing::Number}) {
      DType dtype = DType::Bool;
      for (const Term& term : terms) {
        if (term.data_->standing == standing) dtype = promote(dtype, term.dtype());
      }
      if (kind_of(dtype) > kind_of(result)) result = dtype;
    }
    return result;
  }

  // x as an argument of an instruction of this type.
  static Term convert(const Term& x, DType dtype) {
    const Term::Data& data = *x.data_;
    if (data.fn == Fn::Scalar && kind_of(dtype) >= kind_of(data.dtype)) {
      return Term({.fn = Fn::Scalar, .dtype = dtype, .standing = data.standing, .scalar = data.scalar});
    }
    return computed_as(data.dtype) == computed_as(dtype) ? x : make(Fn::Cast, dtype, {x});
  }

  // Instructions of half types do not round, but `x == 0.1` must compare x with 0.1 as x would hold it.
  static Term convert_exactly(const Term& x, DType dtype) {
    if (x.dtype() == dtype) return x;
    if (x.data_->fn != Fn::Scalar) return make(Fn::Cast, dtype, {x});
    if (!is_half(dtype) || is_exact_in_halves(x.data_->scalar)) return convert(x, dtype);
    return make(Fn::Cast, dtype, {convert(x, DType::F32)});
  }

  static Term promoted(Fn fn, std::vector<Term> arguments, bool needs_float) {
    DType dtype = result_type(arguments);
    if (needs_float && !is_float(dtype)) dtype = DType::F32;
    const bool compares = is_comparison(fn);
    for (Term& x : arguments) x = compares && is_half(dtype) ? convert_exactly(x, dtype) : convert(x, dtype);
    return make(fn, compares ? DType::Bool : dtype, std::move(arguments));
  }

  Expr expr;
  std::vector<Value> operands;
  std::unordered_map<const void*, int> instructions;

  int emit(const Term& term) {
    const Term::Data& data = *term.data_;
    const void* key = data.operand ? static_cast<const void*>(data.operand.get()) : &data;
    if (const auto found = instructions.find(key); found != instructions.end()) return found->second;
    if (data.fn == Fn::Scalar) return instructions[key] = expr.scalar(data.scalar, data.dtype);
    if (data.fn == Fn::Operand) {
      operands.push_back(data.operand);
      return instructions[key] = expr.operand(static_cast<int>(operands.size()) - 1, data.dtype);
    }
    auto arguments = transformed(data.arguments, [&](const Term& argument) { return emit(argument); });
    return instructions[key] = expr.apply(data.fn, data.dtype, std::move(arguments));
  }

  Value build(const Term& term, DType dtype) {
    const Term::Data& data = *term.data_;
    if (data.operand) return cast(data.operand, dtype);
    // A Cast's type says how it rounds, so it cannot be relabelled.
    const Term result = data.fn == Fn::Cast ? convert_exactly(term, dtype) : convert(term, dtype);
    emit(result);
    expr.instructions.back().dtype = dtype;
    Shape shape;
    for (const Value& operand : operands) shape = common_shape(shape, operand->shape);
    for (Value& operand : operands) operand = broadcast_to(operand, shape);
    return pointwise(std::move(expr), std::move(operands));
  }
};

Term::Term(Data data) : data_(std::make_shared<const Data>(std::move(data))) {}
Term::Term(const Value& x)
    : Term({Fn::Operand, x->dtype, x->rank() == 0 ? Standing::RankZero : Standing::Tensor, {}, x}) {}
Term::Term(const Size& integer) : Term({Fn::Scalar, DType::I64, Standing::Number, {}, nullptr, integer}) {}
Term::Term(double number) : Term({Fn::Scalar, DType::F32, Standing::Number, {}, nullptr, number}) {}

Term Term::boolean(bool value) {
  return Term({Fn::Scalar, DType::Bool, Standing::Number, {}, nullptr, Size(value ? 1 : 0)});
}

DType Term::dtype() const { return data_->dtype; }

Term call(Fn fn, const std::vector<Term>& arguments) {
  return TermAlgebra::promoted(fn, arguments, fn >= Fn::Exp && fn <= Fn::Gelu);
}

Term operator/(const Term& a, const Term& b) { return TermAlgebra::promoted(Fn::Div, {a, b}, true); }

Term where(const Term& condition, const Term& then, const Term& otherwise) {
  const DType dtype = TermAlgebra::result_type({then, otherwise});
  return TermAlgebra::make(Fn::Select, dtype,
                           {as_type(condition, DType::Bool), TermAlgebra::convert(then, dtype),
                            TermAlgebra::convert(otherwise, dtype)});
}

Term as_type(const Term& x, DType dtype) { return TermAlgebra::convert_exactly(x, dtype); }
Term to_float(const Term& x) { return is_float(x.dtype()) ? x : as_type(x, DType::F32); }

Value build(const Term& term) { return build(term, term.dtype()); }
Value build(const Term& term, DType dtype) { return TermAlgebra().build(term, dtype); }

}  // namespace ingot::ir
