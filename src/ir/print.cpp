// A graph as text for people: a line for each node.
#include <algorithm>
#include <unordered_map>

#include "base/format.h"
#include "base/overloaded.h"
#include "ir/attributes.h"
#include "ir/graph.h"

namespace ingot::ir {
namespace {

using Names = std::unordered_map<const Node*, std::string>;

// A name may hold anything, and must neither end its line nor command a terminal.
std::string without_controls(std::string_view text) {
  std::string shown;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = [&](size_t at) { return at < text.size() ? static_cast<unsigned char>(text[at]) : 0; };
    const bool is_c1 = byte(i) == 0xC2 && byte(i + 1) >= 0x80 && byte(i + 1) < 0xA0;  // in UTF-8
    if (is_c1) ++i;
    shown += is_c1 || byte(i) < 0x20 || byte(i) == 0x7F ? formatted("\\x{:02x}", byte(i))
                                                        : std::string(1, text[i]);
  }
  return shown;
}

std::vector<std::string> names_of(const std::vector<Value>& values, const Names& names) {
  return transformed(values, [&](const Value& value) { return names.at(value.get()); });
}

std::string print_primitive(const Node& node, const Names& names) {
  std::vector<std::string> parts = names_of(node.inputs, names);
  if (const auto* pointwise = node.as<op::Pointwise>()) return to_string(pointwise->expr, parts);
  std::vector<std::string> score_operands{"_"};
  if (const auto* attention = node.as<op::Attention>()) {
    score_operands.insert(score_operands.end(), parts.begin() + attention->first_score_input(), parts.end());
    parts.resize(attention->first_score_input());
  }
  const Overloaded print{
      [](const std::string& text) { return "'" + text + "'"; },
      [&](const Expr& score) { return to_string(score, score_operands); },
      [](const Shape& shape) { return shape.empty() ? "" : ingot::to_string(shape); },
      [](const std::vector<int>& axes) { return axes.empty() ? "" : ingot::to_string(axes); },
      [](const std::array<int64_t, 2>& pair) { return formatted("[{}, {}]", pair[0], pair[1]); },
      [](const std::vector<double>& values) {
        return formatted("[{}]",
                         join(transformed(values, [](double x) { return formatted("{}", x); }), ", "));
      },
      [](op::Normalize::Kind kind) { return to_string(kind); },
      [](op::Attention::Zeroed rows) { return rows == op::Attention::Zeroed::Hidden ? "" : to_string(rows); },
      [](bool flag) { return flag ? "true" : ""; },
      [](const auto& value) { return formatted("{}", value); }};
  const auto add = [&](std::string_view name, const auto& value) {
    if (const std::string text = print(value); !text.empty()) parts.push_back(formatted("{}={}", name, text));
  };
  std::visit([&](const auto& op) { for_each_attribute(op, add); }, node.op);
  return formatted("{}({})", name_of(node.op), join(parts, ", "));
}

std::string print_node(const Node& node, const Names& names) {
  std::string text =
      formatted("{}: {}{} = {}", names.at(&node), node.dtype, node.shape, print_primitive(node, names));
  if (!node.epilogue.expr.empty()) {
    std::vector<std::string> operands = names_of(node.epilogue.operands, names);
    operands.insert(operands.begin(), "_");
    text += " then " + to_string(node.epilogue.expr, operands);
  }
  if (!node.overflow.empty()) text += ", checked for overflow";
  if (!node.layers.empty()) text += "  # " + join(node.layers, ", ");
  return without_controls(text) + "\n";
}

}  // namespace

std::string to_string(const Graph& graph) {
  std::string text;
  for (const Symbol& symbol : graph.symbols) {
    text += formatted("dim {}: {} to {}\n", symbol.name, symbol.min, symbol.max);
  }
  for (const Guard& guard : graph.guards) text += formatted("guard {}\n", guard.text);
  Names names;
  for (const auto& nodes : {leaves_of(graph), topological_order(graph)}) {
    for (const Value& node : nodes) {
      if (names.emplace(node.get(), formatted("%{}", names.size())).second) text += print_node(*node, names);
    }
  }
  for (const auto& [symbol, bound, count] : graph.counted)
    text += formatted("dim {} = {}, at most {}\n", symbol.name, names.at(count.get()), bound);
  for (const Output& output : graph.outputs) {
    text += formatted("output '{}' = {}\n", without_controls(output.name), names.at(output.value.get()));
  }
  for (const State& state : graph.states) {
    text += formatted("state '{}' = {}\n", without_controls(state.name()),
                      names.at((state.next ? state.next : state.now).get()));
  }
  return text;
}

}  // namespace ingot::ir
