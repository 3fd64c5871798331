#include "runtime/signature.h"

#include <algorithm>

#include "base/format.h"
#include "base/lists.h"

namespace ingot::runtime {
namespace {

void check_count(std::string_view role, const std::vector<plan::Port>& ports, size_t given) {
  if (given == ports.size()) return;
  const auto names = transformed(ports, [](const plan::Port& port) { return port.name; });
  fail(ErrorKind::Input, "the model has {} {}{} ({}), but got {}", ports.size(), role,
       ports.size() == 1 ? "" : "s", join(names, ", "), given);
}

void check_tensor(std::string_view role, const plan::Port& port, const TensorView& tensor) {
  if (tensor.dtype != port.dtype) {
    fail(ErrorKind::Input, "{} '{}' has type {}, but the model was compiled for {}; convert it", role,
         port.name, tensor.dtype, port.dtype);
  }
  if (tensor.shape.size() != port.shape.size()) {
    fail(ErrorKind::Input, "{} '{}' has shape {}, but the model was compiled for {}", role, port.name,
         tensor.shape, port.shape);
  }
  if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size()) {
    fail(ErrorKind::Input, "{} '{}' has shape {} but strides {}", role, port.name, tensor.shape,
         tensor.strides);
  }
}

}  // namespace

Signature::Signature(const plan::Plan& plan)
    : of_state(state_symbols(plan)), left_to_state(of_state), plan_(plan) {
  std::vector<Symbol> unknown;
  for (const plan::Port& port : plan.inputs) {
    for (const Size& size : port.shape) {
      for (const Symbol& symbol : size.symbols()) {
        if (!contains(unknown, symbol)) unknown.push_back(symbol);
        std::erase(left_to_state, symbol);
      }
    }
  }
  add_equations(unknown, true);
  while (!unknown.empty()) {
    const size_t before = unknown.size();
    add_equations(unknown, false);
    if (unknown.size() == before) {
      fail(ErrorKind::Compile,
           "the inputs' shapes do not determine dimension '{0}'; give an input an axis of size {0} or a*{0} "
           "+ b",
           unknown.front().name);
    }
  }
}

void Signature::add_equations(std::vector<Symbol>& unknown, bool bare_symbols_only) {
  for (size_t input = 0; input < plan_.inputs.size(); ++input) {
    const Shape& shape = plan_.inputs[input].shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      const Size& size = shape[axis];
      std::vector<Symbol> open = size.symbols();
      std::erase_if(open, [&](const Symbol& symbol) { return !contains(unknown, symbol); });
      if (open.size() != 1 || (bare_symbols_only && size != Size(open.front()))) continue;
      const Symbol& symbol = open.front();
      const Size first = substitute(size, symbol, symbol.min);
      const Size slope = substitute(size, symbol, symbol.min + 1) - first,
                 offset = first - slope * symbol.min;
      if (size != slope * Size(symbol) + offset) continue;
      equations_.push_back({symbol, input, axis, slope, offset});
      std::erase(unknown, symbol);
    }
  }
}

int64_t Signature::solve(const Equation& equation, int64_t size, const SymbolValues& known) const {
  const auto& [symbol, input, axis, slope_size, offset_size] = equation;
  const plan::Port& port = plan_.inputs[input];
  const int64_t slope = slope_size.evaluate(known), offset = offset_size.evaluate(known);
  if (slope == 0) {
    fail(ErrorKind::Input, "input '{}': dimension {} ({}) does not determine {} in an empty call", port.name,
         axis, port.shape[axis], symbol.name);
  }
  const int64_t first = slope * symbol.min + offset, last = slope * symbol.max + offset;
  const int64_t low = std::min(first, last), high = std::max(first, last);
  if (size < low || size > high || (size - offset) % slope != 0) {
    fail(ErrorKind::Input, "input '{}': dimension {} ({}) is {}, but the model was compiled for {} to {}{}",
         port.name, axis, port.shape[axis], size, low, high,
         std::abs(slope) == 1 ? "" : formatted(" in steps of {}", std::abs(slope)));
  }
  return (size - offset) / slope;
}

void Signature::refuse_size(size_t input, size_t axis, int64_t size, const SymbolValues& symbols) const {
  const plan::Port& port = plan_.inputs[input];
  const Size& expected = port.shape[axis];
  if (expected.is_constant()) {
    fail(ErrorKind::Input,
         "input '{}': dimension {} is {}, but the model was compiled for {}; compile it with that dimension "
         "dynamic",
         port.name, axis, size, expected);
  }
  std::vector<std::string> causes;
  for (const Equation& equation : equations_) {
    if (!contains(expected.symbols(), equation.symbol)) continue;
    causes.push_back(formatted("dimension {} of input '{}' sets {} to {}", equation.axis,
                               plan_.inputs[equation.input].name, equation.symbol.name,
                               symbols.at(equation.symbol.name)));
  }
  fail(ErrorKind::Input, "input '{}': dimension {} ({}) is {}, but must be {}, since {}", port.name, axis,
       expected, size, expected.evaluate(symbols), join(causes, " and "));
}

SymbolValues Signature::solve(std::span<const TensorView> inputs, SymbolValues symbols) const {
  check_count("input", plan_.inputs, inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) check_tensor("input", plan_.inputs[i], inputs[i]);

  for (const Equation& equation : equations_) {
    const int64_t value = solve(equation, inputs[equation.input].shape[equation.axis], symbols);
    symbols.emplace(equation.symbol.name, value);
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    for (size_t axis = 0; axis < inputs[i].shape.size(); ++axis) {
      const int64_t size = inputs[i].shape[axis];
      if (size != plan_.inputs[i].shape[axis].evaluate(symbols)) refuse_size(i, axis, size, symbols);
    }
  }
  for (const Guard& guard : plan_.guards) {
    if (guard.condition.holds(symbols)) continue;
    std::vector<std::string> values, small;
    for (const Symbol& symbol : guard.condition.margin.symbols()) {
      values.push_back(formatted("{} is {}", symbol.name, symbols.at(symbol.name)));
      if (symbols.at(symbol.name) < 2) small.push_back(symbol.name);
    }
    // A dynamic size is traced at 2 or more whatever the example, so another example would not help.
    const std::string remedy =
        small.empty()
            ? "compile it with an example like this input"
            : formatted("compile a separate model for this size, with {} static", join(small, " and "));
    fail(ErrorKind::Input, "{}, but the model was traced only for {}; {}", join(values, " and "), guard.text,
         remedy);
  }
  return symbols;
}

void Signature::check_outputs(std::span<const TensorView> outputs, const SymbolValues& symbols) const {
  check_count("output", plan_.outputs, outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const plan::Port& port = plan_.outputs[i];
    const TensorView& output = outputs[i];
    check_tensor("output", port, output);
    for (size_t axis = 0; axis < port.shape.size(); ++axis) {
      if (output.shape[axis] != port.shape[axis].evaluate(symbols)) {
        fail(ErrorKind::Input, "output '{}' has shape {}, but these inputs give {}", port.name, output.shape,
             evaluate(port.shape, symbols));
      }
      const bool repeats = !output.strides.empty() && output.strides[axis] == 0 && output.shape[axis] > 1;
      if (repeats && count_elements(output.shape) != 0) {
        fail(ErrorKind::Input,
             "output '{}' is broadcast along dimension {}; pass a tensor with memory of its own", port.name,
             axis);
      }
    }
  }
}

std::vector<int64_t> evaluate(const Shape& shape, const SymbolValues& symbols) {
  return transformed(shape, [&](const Size& size) { return size.evaluate(symbols); });
}

SymbolValues largest_symbols(const plan::Plan& plan) {
  SymbolValues symbols;
  for (const Symbol& symbol : plan.symbols) symbols[symbol.name] = symbol.max;
  return symbols;
}

}  // namespace ingot::runtime
