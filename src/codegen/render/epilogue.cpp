#include "codegen/render/epilogue.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/types.h"

namespace ingot::codegen {

using ir::Fn;

namespace {

std::string render_scalar(Writer& writer, const ir::Instruction& instruction) {
  const auto* size = std::get_if<Size>(&instruction.scalar);
  if (size == nullptr) return literal(std::get<double>(instruction.scalar), instruction.dtype);
  if (size->is_constant() && is_float(instruction.dtype))
    return literal(static_cast<double>(size->constant()), instruction.dtype);
  const std::string value = *size == INT64_MIN ? "0x8000000000000000" : to_string(*size);
  return formatted("static_cast<{}>({})", computed_type(instruction.dtype),
                   size->is_constant() ? value : writer.integer(*size));
}

const char* operator_of(Fn fn) {
  switch (fn) {
    case Fn::Add: return "+";
    case Fn::Sub: return "-";
    case Fn::Mul: return "*";
    case Fn::And: return "&";
    case Fn::Or: return "|";
    case Fn::Xor: return "^";
    case Fn::Equal: return "==";
    case Fn::NotEqual: return "!=";
    case Fn::Less: return "<";
    case Fn::LessEqual: return "<=";
    default: return nullptr;
  }
}

// `grade` is a prefix in kernels/common/scalar.cuh, or empty.
std::string function_of(Fn fn, const std::string& grade) {
  switch (fn) {
    case Fn::Abs: return "absolute";
    case Fn::Round: return "rint";
    case Fn::Min: return "minimum";
    case Fn::Max: return "maximum";
    case Fn::Pow: return "power";
    case Fn::Div: return "divide";
    case Fn::Fmod: return "truncated_remainder";
    case Fn::FloorDiv: return "floor_divide";
    case Fn::Remainder: return "floored_remainder";
    case Fn::Exp:
    case Fn::Tanh: return (grade.empty() ? "" : "quick_") + to_string(fn);
    case Fn::Sigmoid:
    case Fn::Gelu: return grade + to_string(fn);
    default: return to_string(fn);  // as in C
  }
}

std::string render_function(const ir::Instruction& instruction, const Names& x, const std::string& grade) {
  const std::string type = computed_type(instruction.dtype);
  if (instruction.fn == Fn::Cast)
    return formatted("widen(convert<{}>({}))", stored_type(instruction.dtype), x[0]);
  if (instruction.fn == Fn::Custom) {
    Names parameters;
    for (size_t i = 0; i < x.size(); ++i) parameters.push_back(formatted("const auto x{}", i));
    // The line break keeps a comment in the code from hiding what follows it.
    return formatted("convert<{}>([]({}) {{ return ({}\n); }}({}))", type, join(parameters, ", "),
                     instruction.code, join(x, ", "));
  }
  if (instruction.fn == Fn::Select) return formatted("{} ? {} : {}", x[0], x[1], x[2]);
  if (instruction.fn == Fn::Not) return (is_integer(instruction.dtype) ? "~" : "!") + x[0];
  if (instruction.fn >= Fn::Floor && instruction.fn <= Fn::Trunc && !is_float(instruction.dtype)) return x[0];
  // Unsigned, so that integers wrap.
  const std::string left = is_integer(instruction.dtype) ? formatted("static_cast<u64>({})", x[0]) : x[0];
  if (instruction.fn == Fn::Neg) return "-" + left;
  if (const char* symbol = operator_of(instruction.fn)) return formatted("{} {} {}", left, symbol, x[1]);
  return formatted("{}({})", function_of(instruction.fn, type == "float" ? grade : ""), join(x, ", "));
}

// Whether all that follows the instruction keeps its relative error. `sqrt(1 - x / y)` does not: where the
// two are equal, it needs a quotient of exactly 1.
bool is_only_scaled(const ir::Expr& expr, size_t place) {
  std::vector<bool> depends(expr.instructions.size());
  depends[place] = true;
  for (size_t i = place + 1; i < depends.size(); ++i) {
    const ir::Instruction& user = expr.instructions[i];
    depends[i] = std::ranges::any_of(user.arguments, [&](int argument) -> bool { return depends[argument]; });
    const bool scales = contains(std::array{Fn::Mul, Fn::Div, Fn::Neg, Fn::Min, Fn::Max, Fn::Cast}, user.fn);
    if (depends[i] && !(scales && is_float(user.dtype))) return false;
  }
  return true;
}

// Whether it divides by a number whose reciprocal cannot leave the range of fp32. Operand 0 may be
// unrounded.
bool divides_by_tame(const ir::Expr& expr, const ir::Instruction& instruction) {
  if (instruction.fn != Fn::Div || computed_type(instruction.dtype) != "float") return false;
  const ir::Instruction& divisor = expr.instructions[instruction.arguments[1]];
  if (divisor.fn == Fn::Operand) return divisor.dtype == DType::F16 && divisor.operand > 0;
  const auto* number = std::get_if<double>(&divisor.scalar);
  return divisor.fn == Fn::Scalar &&
         (number == nullptr || (std::abs(*number) > 1e-30 && std::abs(*number) < 1e30));
}

}  // namespace

Names render_expr(Writer& writer, const ir::Expr& expr, const Names& operands, DType result) {
  // Rounding to an integer could turn a small error into a large one.
  const bool quick = is_storage(result) && !expr.any_of([](const ir::Instruction& instruction) {
    return instruction.fn >= Fn::Floor && instruction.fn <= Fn::Trunc;
  });
  Names statements;
  for (const ir::Instruction& instruction : expr.instructions) {
    Names arguments;
    for (const int argument : instruction.arguments) arguments.push_back(formatted("v{}", argument));
    std::string value;
    if (instruction.fn == Fn::Operand) {
      value = operands[instruction.operand];
    } else if (instruction.fn == Fn::Scalar) {
      value = render_scalar(writer, instruction);
    } else if (instruction.fn == Fn::Cast && instruction.dtype == result &&
               &instruction == &expr.instructions.back()) {
      value = formatted("convert<{}>({})", computed_type(result), arguments[0]);  // the store rounds
    } else if (quick && divides_by_tame(expr, instruction) && is_only_scaled(expr, statements.size())) {
      const bool is_literal = expr.instructions[instruction.arguments[1]].fn == Fn::Scalar;
      value =
          formatted("{} * {}({})", arguments[0], is_literal ? "(1 / " : "(fast_reciprocal", arguments[1]) +
          ")";
    } else {
      const bool is_coarse = is_narrow(result) && is_only_scaled(expr, statements.size());
      value = render_function(instruction, arguments, !quick ? "" : is_coarse ? "coarse_" : "quick_");
    }
    statements.push_back(
        formatted("const {} v{} = {};", computed_type(instruction.dtype), statements.size(), value));
  }
  statements.push_back(formatted("return v{};", statements.size() - 1));
  return statements;
}

void render_expression(Writer& writer, const Epilogue& epilogue, const Names& coordinates, int lanes,
                       const Names* staged, const std::string& prefix) {
  Names operands, fields, loads;
  if (epilogue.value) operands.emplace_back("value");
  for (size_t i = 0; i < epilogue.operands.size(); ++i) {
    if (staged != nullptr && !(*staged)[i].empty()) {
      operands.push_back("staged." + (*staged)[i]);
      continue;
    }
    const View& view = epilogue.operands[i];
    fields.push_back(formatted("Vec<{}, {}> x{}; ", stored_type(view.dtype), lanes, i));
    loads.push_back(writer.load(view, coordinates, lanes));
    operands.push_back(formatted("widen(fetched.x{}.lane[lane])", i));
  }
  writer.member(formatted("struct {}Fetched {{ {}}};", prefix, join(fields, "")));
  writer.function(formatted("{0}Fetched {0}fetch({1})", prefix, parameters(coordinates)),
                  {formatted("return {{{}}};", join(loads, ", "))});
  writer.function(
      formatted("{1} {0}epilogue({2} value, const {0}Fetched& fetched, int lane{3})", prefix,
                computed_type(epilogue.result.dtype), computed_type(epilogue.value.value_or(DType::Bool)),
                staged != nullptr ? ", const auto& staged" : ""),
      epilogue.expr.empty() ? Names{"return value;"}
                            : render_expr(writer, epilogue.expr, operands, epilogue.result.dtype));
}

void render_epilogue(Writer& writer, const Epilogue& epilogue, const Names& coordinates, int lanes) {
  render_expression(writer, epilogue, coordinates, lanes);
  writer.write_function(epilogue.result, coordinates, lanes, epilogue.overflow_fault);
}

void render_columns(Writer& writer, const std::string& name, const std::vector<View>& views) {
  Names loads;
  for (const View& view : views)
    loads.push_back(formatted("widen({}.lane[0])", writer.load(view, {"column"}, 1)));
  writer.function(formatted("Vec<float, {}> {}(Index column)", loads.size() + 1, name),
                  {formatted("return {{{}}};", join(loads, ", "))});
}

bool is_column_operand(const View& view) {
  return computed_type(view.dtype) == "float" && !varies_along(view.layout, 0) &&
         !varies_along(view.layout, 1);
}

int widest_lanes(const std::vector<View>& views, const Size& unit, int most) {
  for (int lanes = most; lanes > 1; lanes /= 2) {
    const auto fits = [&](const View& view) {
      return lanes * size_of(view.dtype) <= 16 && is_vector(view.layout, view.layout.rank() - 1, lanes);
    };
    if (divisible(unit, lanes) && std::ranges::all_of(views, fits)) return lanes;
  }
  return 1;
}

}  // namespace ingot::codegen
