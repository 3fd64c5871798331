#include "reference/expression.h"

#include <algorithm>
#include <numbers>

#include "base/format.h"
#include "base/half.h"
#include "reference/scalar.h"

namespace ingot::reference {
namespace {

using ir::Fn;

constexpr int64_t kBlock = 512;

// The values of each instruction for one block, in the instruction's lane.
class Registers {
 public:
  explicit Registers(const ir::Expr& expr) {
    for (const ir::Instruction& instruction : expr.instructions)
      blocks_.push_back(HostTensor::allocate(lane_of(instruction.dtype), {kBlock}));
  }

  template <class T>
  T* of(int instruction) const {
    return static_cast<T*>(blocks_[instruction].data.get());
  }

 private:
  std::vector<HostTensor> blocks_;
};

// Runs one instruction. T is the lane of its last argument.
template <class T>
struct InstructionRunner {
  const Registers& registers;
  const ir::Instruction& instruction;
  int index;
  int64_t count;

  const T* argument(int i) const { return registers.of<T>(instruction.arguments[i]); }

  template <class Result = T, class F>
  void unary(const F& f) const {
    std::transform(argument(0), argument(0) + count, registers.of<Result>(index), f);
  }

  template <class Result = T, class F>
  void binary(const F& f) const {
    std::transform(argument(0), argument(0) + count, argument(1), registers.of<Result>(index), f);
  }

  void select() const {
    const int64_t* condition = registers.of<int64_t>(instruction.arguments[0]);
    const T *then = argument(1), *otherwise = argument(2);
    T* out = registers.of<T>(index);
    for (int64_t i = 0; i < count; ++i) out[i] = condition[i] != 0 ? then[i] : otherwise[i];
  }

  void cast() const {
    switch (instruction.dtype) {
      case DType::F16: return unary<float>([](T x) { return float(Float16(static_cast<float>(x))); });
      case DType::BF16: return unary<float>([](T x) { return float(BFloat16(static_cast<float>(x))); });
      case DType::F8: return unary<float>([](T x) { return float(Float8(static_cast<float>(x))); });
      case DType::Q8: return unary<float>([](T x) { return float(Fixed8(static_cast<float>(x))); });
      case DType::F32: return unary<float>([](T x) { return static_cast<float>(x); });
      case DType::F64: return unary<double>([](T x) { return static_cast<double>(x); });
      case DType::Bool: return unary<int64_t>([](T x) { return x != 0; });
      default: break;
    }
    if constexpr (std::integral<T>) {
      unary([](T x) { return x; });
    } else {
      unary<int64_t>([](T x) { return scalar::to_integer(x); });
    }
  }

  void run_own_lane() const requires std::floating_point<T> {
    switch (instruction.fn) {
      case Fn::Floor: return unary([](T x) { return std::floor(x); });
      case Fn::Ceil: return unary([](T x) { return std::ceil(x); });
      case Fn::Round: return unary([](T x) { return std::nearbyint(x); });
      case Fn::Trunc: return unary([](T x) { return std::trunc(x); });
      case Fn::Exp: return unary([](T x) { return std::exp(x); });
      case Fn::Expm1: return unary([](T x) { return std::expm1(x); });
      case Fn::Log: return unary([](T x) { return std::log(x); });
      case Fn::Log1p: return unary([](T x) { return std::log1p(x); });
      case Fn::Sqrt: return unary([](T x) { return std::sqrt(x); });
      case Fn::Rsqrt: return unary([](T x) { return 1 / std::sqrt(x); });
      case Fn::Sin: return unary([](T x) { return std::sin(x); });
      case Fn::Cos: return unary([](T x) { return std::cos(x); });
      case Fn::Tanh: return unary([](T x) { return std::tanh(x); });
      case Fn::Erf: return unary([](T x) { return std::erf(x); });
      case Fn::Sigmoid: return unary([](T x) { return 1 / (1 + std::exp(-x)); });
      case Fn::Tan: return unary([](T x) { return std::tan(x); });
      case Fn::Asin: return unary([](T x) { return std::asin(x); });
      case Fn::Acos: return unary([](T x) { return std::acos(x); });
      case Fn::Atan: return unary([](T x) { return std::atan(x); });
      case Fn::Sinh: return unary([](T x) { return std::sinh(x); });
      case Fn::Cosh: return unary([](T x) { return std::cosh(x); });
      case Fn::Asinh: return unary([](T x) { return std::asinh(x); });
      case Fn::Acosh: return unary([](T x) { return std::acosh(x); });
      case Fn::Atanh: return unary([](T x) { return std::atanh(x); });
      case Fn::Erfc: return unary([](T x) { return std::erfc(x); });
      case Fn::Lgamma: return unary([](T x) { return std::lgamma(x); });
      case Fn::Atan2: return binary([](T y, T x) { return std::atan2(y, x); });
      case Fn::Gelu: return unary([](T x) { return x / 2 * std::erfc(-x / std::numbers::sqrt2_v<T>); });
      default: fail(ErrorKind::Internal, "{} has no meaning for floats", instruction.fn);
    }
  }

  void run_own_lane() const requires std::integral<T> {
    switch (instruction.fn) {
      case Fn::Floor:
      case Fn::Ceil:
      case Fn::Round:
      case Fn::Trunc: return unary([](T x) { return x; });
      case Fn::Not: return unary([&](T x) { return instruction.dtype == DType::Bool ? T{x == 0} : ~x; });
      case Fn::And: return binary(std::bit_and<T>());
      case Fn::Or: return binary(std::bit_or<T>());
      case Fn::Xor: return binary(std::bit_xor<T>());
      default: fail(ErrorKind::Internal, "{} has no meaning for integers", instruction.fn);
    }
  }

  void run() const {
    switch (instruction.fn) {
      case Fn::Cast: return cast();
      case Fn::Select: return select();
      case Fn::Neg: return unary([](T x) { return scalar::neg(x); });
      case Fn::Abs: return unary([](T x) { return scalar::abs(x); });
      case Fn::Add: return binary([](T a, T b) { return scalar::add(a, b); });
      case Fn::Sub: return binary([](T a, T b) { return scalar::sub(a, b); });
      case Fn::Mul: return binary([](T a, T b) { return scalar::mul(a, b); });
      case Fn::Min: return binary([](T a, T b) { return scalar::min(a, b); });
      case Fn::Max: return binary([](T a, T b) { return scalar::max(a, b); });
      case Fn::Pow: return binary([](T a, T b) { return scalar::pow(a, b); });
      case Fn::Div: return binary([](T a, T b) { return scalar::div(a, b); });
      case Fn::Fmod: return binary([](T a, T b) { return scalar::fmod(a, b); });
      case Fn::FloorDiv: return binary([](T a, T b) { return scalar::floor_div(a, b); });
      case Fn::Remainder: return binary([](T a, T b) { return scalar::remainder(a, b); });
      case Fn::Equal: return binary<int64_t>(std::equal_to<T>());
      case Fn::NotEqual: return binary<int64_t>(std::not_equal_to<T>());
      case Fn::Less: return binary<int64_t>(std::less<T>());
      case Fn::LessEqual: return binary<int64_t>(std::less_equal<T>());
      default: return run_own_lane();
    }
  }
};

// Unlike floats, integers take their type's range at every instruction.
void wrap(const Registers& registers, int index, DType dtype, int64_t count) {
  if (is_float(dtype) || bits_of(dtype) == 64) return;
  int64_t* values = registers.of<int64_t>(index);
  std::transform(values, values + count, values,
                 [&](int64_t x) { return dtype == DType::Bool ? int64_t{x != 0} : wrap_integer(dtype, x); });
}

template <class T>
T value_of(const ir::Scalar& scalar, const SymbolValues& symbols) {
  const auto* size = std::get_if<Size>(&scalar);
  return size != nullptr ? static_cast<T>(size->evaluate(symbols)) : static_cast<T>(std::get<double>(scalar));
}

}  // namespace

Expression::Expression(const ir::Expr& expr, const std::vector<Tensor>& operands, const SymbolValues& symbols)
    : expr_(expr), symbols_(symbols), operands_(operands.begin(), operands.end()) {}

void Expression::evaluate(int64_t first, int64_t count, const Elements& out, int64_t out_first) const {
  const Registers registers(expr_);
  const int instructions = static_cast<int>(expr_.instructions.size());
  for (int64_t done = 0; done < count; done += kBlock) {
    const int64_t length = std::min(kBlock, count - done);
    for (int i = 0; i < instructions; ++i) {
      const ir::Instruction& instruction = expr_.instructions[i];
      if (instruction.fn == Fn::Scalar && done > 0) continue;
      with_lane(instruction.arguments.empty() ? instruction.dtype
                                              : expr_.instructions[instruction.arguments.back()].dtype,
                [&]<class T>(T) {
                  if (instruction.fn == Fn::Scalar) {
                    std::fill_n(registers.of<T>(i), length, value_of<T>(instruction.scalar, symbols_));
                  } else if (instruction.fn == Fn::Operand) {
                    operands_[instruction.operand].read(first + done, length, registers.of<T>(i));
                  } else {
                    InstructionRunner<T>{registers, instruction, i, length}.run();
                  }
                });
      wrap(registers, i, instruction.dtype, length);
    }
    with_lane(dtype(),
              [&]<class T>(T) { out.write(out_first + done, length, registers.of<T>(instructions - 1)); });
  }
}

}  // namespace ingot::reference
