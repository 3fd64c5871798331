#include "import/onnx/numbers.h"

#include <algorithm>
#include <cmath>

#include "base/condition.h"
#include "ir/rules.h"

namespace ingot::importer::onnx {
namespace {

using ir::Fn;
using Result = std::optional<Number>;
using Shares = Quotient::Shares;

double rounded(double x, DType dtype) {
  if (dtype == DType::F64 || x == 0 || !std::isfinite(x)) return x;
  const TypeTraits& type = traits_of(dtype);
  const int unit = std::max(std::ilogb(x), 1 - type.max_exponent()) + 1 - type.digits;
  const double near = std::ldexp(std::nearbyint(std::ldexp(x, -unit)), unit);
  return std::abs(near) < std::ldexp(2, type.max_exponent()) ? near : std::copysign(HUGE_VAL, x);
}

bool is_within(const Size& x, int bits) {
  return x.min() >= -(int64_t{1} << bits) && x.max() < int64_t{1} << bits;
}

// Nothing where the type would wrap it.
Result as_integer(const Size& x, DType dtype) {
  return x.min() >= min_integer(dtype) && x.max() <= max_integer(dtype) ? Result(x) : std::nullopt;
}

Size truth(const Condition& condition) { return min(max(condition.margin + 1, 0), 1); }

Size compared(Fn fn, const Size& a, const Size& b) {
  if (fn == Fn::Equal || fn == Fn::NotEqual) return truth(fn == Fn::Equal ? equal(a, b) : !equal(a, b));
  return truth(fn == Fn::Less ? !at_least(a, b) : at_most(a, b));
}

// Towards zero, by a positive divisor.
Size truncated(const Size& a, const Size& b) { return floor_div(max(a, 0), b) - floor_div(max(-a, 0), b); }

std::optional<Size> divided(Fn fn, const Size& a, const Size& b) {
  if (b.max() < 0) return divided(fn, -a, -b);
  if (b.min() <= 0) return std::nullopt;
  if (const auto exact = exact_div(a, b)) return exact;
  return fn == Fn::Div || fn == Fn::Fmod ? truncated(a, b) : floor_div(a, b);
}

std::optional<Size> of_integers(Fn fn, DType dtype, const Size& a, const Size& b) {
  if (ir::is_comparison(fn)) return compared(fn, a, b);
  if (dtype == DType::Bool) {
    if (fn == Fn::Not) return 1 - a;
    if (fn == Fn::Xor) return compared(Fn::NotEqual, a, b);
    if (fn == Fn::And || fn == Fn::Min) return min(a, b);
    return fn == Fn::Or || fn == Fn::Max ? std::optional(max(a, b)) : std::nullopt;
  }
  switch (fn) {
    case Fn::Neg: return -a;
    case Fn::Abs: return max(a, -a);
    case Fn::Add: return a + b;
    case Fn::Sub: return a - b;
    case Fn::Mul: return a * b;
    case Fn::Min: return min(a, b);
    case Fn::Max: return max(a, b);
    case Fn::Pow:
      if (!b.is_constant() || b.constant() < 0 || b.constant() > 8) return std::nullopt;
      return product(Shape(b.constant(), a));
    case Fn::Div:
    case Fn::FloorDiv: return divided(fn, a, b);
    case Fn::Fmod:
    case Fn::Remainder: {
      const std::optional<Size> quotient = divided(fn, a, b);
      return quotient ? std::optional(a - *quotient * b) : std::nullopt;
    }
    default: return std::nullopt;
  }
}

Result of_constants(Fn fn, DType dtype, double a, double b) {
  const auto real = [&](double x) { return Result(rounded(x, ir::computed_as(dtype))); };
  switch (fn) {
    case Fn::Neg: return real(-a);
    case Fn::Abs: return real(std::abs(a));
    case Fn::Floor: return real(std::floor(a));
    case Fn::Ceil: return real(std::ceil(a));
    case Fn::Round: return real(std::nearbyint(a));
    case Fn::Sqrt: return real(std::sqrt(a));
    case Fn::Rsqrt: return real(1 / std::sqrt(a));
    case Fn::Add: return real(a + b);
    case Fn::Sub: return real(a - b);
    case Fn::Mul: return real(a * b);
    case Fn::Div: return real(a / b);
    case Fn::Pow: return real(std::pow(a, b));
    case Fn::Min: return real(a < b || std::isnan(a) ? a : b);
    case Fn::Max: return real(a > b || std::isnan(a) ? a : b);
    case Fn::Equal: return Size(a == b);
    case Fn::NotEqual: return Size(a != b);
    case Fn::Less: return Size(a < b);
    case Fn::LessEqual: return Size(a <= b);
    default: return std::nullopt;
  }
}

// Nothing unless the type holds the numerator with a digit to spare, for then rounding crosses no integer.
Result as_float(Size numerator, Size denominator, DType dtype) {
  if (const auto whole = exact_div(numerator, denominator)) numerator = *whole, denominator = 1;
  if (numerator.is_constant() && denominator.is_constant())
    return rounded(static_cast<double>(numerator.constant()) / static_cast<double>(denominator.constant()),
                   dtype);
  if (!is_within(numerator, traits_of(dtype).digits - 1)) return std::nullopt;
  const bool is_exact = denominator.is_constant() && std::has_single_bit<uint64_t>(denominator.constant());
  return Quotient{numerator, denominator, is_exact ? Shares::Value : Shares::FloorAndCeiling};
}

std::optional<Quotient> exactly(const Number& x) {
  if (const auto* quotient = std::get_if<Quotient>(&x))
    return quotient->shares == Shares::Value ? std::optional(*quotient) : std::nullopt;
  for (int64_t denominator = 1; denominator <= 1024; denominator *= 2) {
    if (const auto whole = as_whole(std::get<double>(x) * static_cast<double>(denominator)))
      return Quotient{*whole, denominator};
  }
  return std::nullopt;
}

// A factor such as 0.7 has no exact float. Whether the product still rounds down as 7*size/10 does is tried
// for every size.
Result scaled(const Size& size, double factor, DType dtype) {
  if (size.min() < 0 || !is_within(size, 20) || !(factor > 0 && factor < 1024)) return std::nullopt;
  for (int64_t q = 1; q <= 1024; ++q) {
    const int64_t p = std::llround(factor * static_cast<double>(q));
    if (rounded(static_cast<double>(p) / static_cast<double>(q), dtype) != factor) continue;
    for (int64_t n = size.min(); n <= size.max(); ++n) {
      if (static_cast<int64_t>(rounded(static_cast<double>(n) * factor, dtype)) != n * p / q)
        return std::nullopt;
    }
    return Quotient{size * p, q, Shares::Floor};
  }
  return std::nullopt;
}

std::optional<Size> to_whole(Fn fn, const Quotient& x) {
  if (fn == Fn::Floor) return floor_div(x.numerator, x.denominator);
  if (fn != Fn::Ceil) return truncated(x.numerator, x.denominator);
  return x.shares == Shares::Floor ? std::nullopt : std::optional(ceil_div(x.numerator, x.denominator));
}

Result of_quotients(Fn fn, DType dtype, const Number& first, const Number& second) {
  if (fn == Fn::Floor || fn == Fn::Ceil) {
    const std::optional<Size> whole = to_whole(fn, std::get<Quotient>(first));
    return whole ? as_float(*whole, 1, dtype) : std::nullopt;
  }
  const std::optional<Quotient> a = exactly(first), b = exactly(second);
  if (!a || !b) {
    const std::optional<Size> size = as_whole(a ? first : second);
    const std::optional<double> factor = as_constant(a ? second : first);
    return fn == Fn::Mul && size && factor ? scaled(*size, *factor, dtype) : std::nullopt;
  }
  const Size left = a->numerator * b->denominator, right = b->numerator * a->denominator;
  const Size common = a->denominator * b->denominator;
  if (ir::is_comparison(fn)) return compared(fn, left, right);
  if (fn == Fn::Mul) return as_float(a->numerator * b->numerator, common, dtype);
  if (fn == Fn::Div) return right.min() > 0 ? as_float(left, right, dtype) : std::nullopt;
  const bool is_linear = fn == Fn::Neg || fn == Fn::Add || fn == Fn::Sub || fn == Fn::Min || fn == Fn::Max;
  return is_linear ? as_float(of_integers(fn, DType::I64, left, right).value(), common, dtype) : std::nullopt;
}

Result converted(const Number& x, DType dtype) {
  if (is_narrow(dtype)) return std::nullopt;  // these saturate, unlike `rounded`
  if (const auto* size = std::get_if<Size>(&x)) {
    if (dtype == DType::Bool) return compared(Fn::NotEqual, *size, 0);
    return is_float(dtype) ? as_float(*size, 1, dtype) : as_integer(*size, dtype);
  }
  if (const auto* real = std::get_if<double>(&x)) {
    if (dtype == DType::Bool) return Size(*real != 0);
    if (is_float(dtype)) return rounded(*real, dtype);
    const std::optional<Size> whole = as_whole(std::trunc(*real));
    return whole ? as_integer(*whole, dtype) : std::nullopt;
  }
  const Quotient& quotient = std::get<Quotient>(x);
  if (is_float(dtype))
    return is_within(quotient.numerator, traits_of(dtype).digits - 1) ? Result(x) : std::nullopt;
  if (dtype == DType::Bool) return compared(Fn::NotEqual, quotient.numerator, 0);
  return as_integer(to_whole(Fn::Trunc, quotient).value(), dtype);
}

Result selected(const Size& condition, const Number& then, const Number& otherwise) {
  if (condition.is_constant()) return condition == 1 ? then : otherwise;
  if (!std::holds_alternative<Size>(then)) return std::nullopt;
  return std::get<Size>(otherwise) + condition * (std::get<Size>(then) - std::get<Size>(otherwise));
}

}  // namespace

Result compute(Fn fn, DType dtype, const std::vector<Number>& arguments) try {
  const Number &a = arguments.front(), &b = arguments.back();
  if (fn == Fn::Cast) return converted(a, dtype);
  if (fn == Fn::Select) return selected(std::get<Size>(a), arguments[1], b);
  if (std::holds_alternative<Size>(a)) {
    const std::optional<Size> result = of_integers(fn, dtype, std::get<Size>(a), std::get<Size>(b));
    return result ? as_integer(*result, dtype) : std::nullopt;
  }
  if (std::holds_alternative<double>(a) && std::holds_alternative<double>(b))
    return of_constants(fn, dtype, std::get<double>(a), std::get<double>(b));
  return of_quotients(fn, ir::computed_as(dtype), a, b);
} catch (const Error&) {
  return std::nullopt;  // a Size overflowed, where a run would wrap
}

std::optional<Size> as_whole(const Number& number) {
  if (const auto* size = std::get_if<Size>(&number)) return *size;
  if (const auto* quotient = std::get_if<Quotient>(&number)) {
    const bool is_whole = quotient->shares == Shares::Value && quotient->denominator == 1;
    return is_whole ? std::optional(quotient->numerator) : std::nullopt;
  }
  const double real = std::get<double>(number);
  if (real != std::floor(real) || !(std::abs(real) <= 0x1p53)) return std::nullopt;
  return static_cast<int64_t>(real);
}

std::optional<double> as_constant(const Number& number) {
  if (const auto* real = std::get_if<double>(&number)) return *real;
  const auto* size = std::get_if<Size>(&number);
  if (size == nullptr || !size->is_constant() || !is_within(*size, 53)) return std::nullopt;
  return static_cast<double>(size->constant());
}

Number element_of(const HostTensor& tensor, int64_t index) {
  if (is_float(tensor.dtype)) return load_float(tensor, index);
  return Size(load_integer(tensor, index));
}

}  // namespace ingot::importer::onnx
