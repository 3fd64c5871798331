#include "ir/expr.h"

#include <array>

#include "base/format.h"

namespace ingot::ir {
namespace {

struct FnInfo {
  std::string_view name;
  int arity;
};

// In the order of Fn.
constexpr auto kFns = std::to_array<FnInfo>(
    {{"operand", 0},   {"scalar", 0}, {"cast", 1},       {"neg", 1},       {"abs", 1},       {"not", 1},
     {"floor", 1},     {"ceil", 1},   {"round", 1},      {"trunc", 1},     {"exp", 1},       {"expm1", 1},
     {"log", 1},       {"log1p", 1},  {"sqrt", 1},       {"rsqrt", 1},     {"sin", 1},       {"cos", 1},
     {"tanh", 1},      {"erf", 1},    {"sigmoid", 1},    {"tan", 1},       {"asin", 1},      {"acos", 1},
     {"atan", 1},      {"sinh", 1},   {"cosh", 1},       {"asinh", 1},     {"acosh", 1},     {"atanh", 1},
     {"erfc", 1},      {"lgamma", 1}, {"atan2", 2},      {"gelu", 1},      {"add", 2},       {"sub", 2},
     {"mul", 2},       {"min", 2},    {"max", 2},        {"pow", 2},       {"and", 2},       {"or", 2},
     {"xor", 2},       {"div", 2},    {"fmod", 2},       {"floor_div", 2}, {"remainder", 2}, {"equal", 2},
     {"not_equal", 2}, {"less", 2},   {"less_equal", 2}, {"custom", -1},   {"select", 3}});
static_assert(kFns.size() == static_cast<size_t>(Fn::Select) + 1);

std::string print(const Instruction& instruction, const std::vector<std::string>& earlier,
                  const std::vector<std::string>& operands) {
  if (instruction.fn == Fn::Operand) return operands.at(instruction.operand);
  if (instruction.fn == Fn::Scalar)
    return std::visit([](const auto& x) { return formatted("{}", x); }, instruction.scalar);
  const auto arguments = transformed(instruction.arguments, [&](int place) { return earlier.at(place); });
  return formatted("{}({})",
                   instruction.fn == Fn::Cast ? to_string(instruction.dtype) : to_string(instruction.fn),
                   join(arguments, ", "));
}

}  // namespace

std::string to_string(Fn fn) { return std::string(kFns.at(static_cast<size_t>(fn)).name); }
Fn fn_named(std::string_view name) {
  return static_cast<Fn>(std::ranges::find(kFns, name, &FnInfo::name) - kFns.begin());
}

int arity(Fn fn) { return kFns.at(static_cast<size_t>(fn)).arity; }

int Expr::append(Instruction instruction) {
  instructions.push_back(std::move(instruction));
  return static_cast<int>(instructions.size()) - 1;
}

int Expr::append(const Expr& part, const std::vector<int>& operands) {
  if (part.empty()) return operands[0];
  return interpret(part, operands, [&](Instruction instruction, const std::vector<int>& arguments) {
    instruction.arguments = arguments;
    return append(std::move(instruction));
  });
}

// An instruction that is used twice gets a name, "t2 = add(x0, x1); mul(t2, t2)": nested, the text could be
// exponential.
std::string to_string(const Expr& expr, const std::vector<std::string>& operands) {
  std::vector<int> uses(expr.instructions.size());
  for (const Instruction& instruction : expr.instructions) {
    for (const int argument : instruction.arguments) ++uses.at(argument);
  }
  std::string definitions;
  std::vector<std::string> texts;
  for (const Instruction& instruction : expr.instructions) {
    const size_t index = texts.size();
    texts.push_back(print(instruction, texts, operands));
    if (uses[index] > 1 && !instruction.arguments.empty()) {
      definitions += formatted("t{} = {}; ", index, texts.back());
      texts.back() = formatted("t{}", index);
    }
  }
  return texts.empty() ? "" : definitions + texts.back();
}

}  // namespace ingot::ir
