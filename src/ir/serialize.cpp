// Enumerations are stored by name, so a stored graph outlives changes to their order.
#include <cmath>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "base/format.h"
#include "ir/attributes.h"
#include "ir/graph.h"

namespace ingot::ir {
namespace {

using Json = nlohmann::json;
constexpr int kVersion = 1;

template <class T>
Json write(const T& value) {
  if constexpr (std::is_enum_v<T> || std::is_same_v<T, Size>) {
    return to_string(value);
  } else {
    return value;
  }
}

// JSON has no infinities and no NaN.
Json write(double value) { return std::isfinite(value) ? Json(value) : Json(formatted("{}", value)); }

Json write(const Shape& shape) {
  Json sizes = Json::array();
  for (const Size& size : shape) sizes.push_back(write(size));
  return sizes;
}

Json write(const Expr& expr) {
  Json instructions = Json::array();
  for (const Instruction& instruction : expr.instructions) {
    Json& json =
        instructions.emplace_back(Json{{"fn", write(instruction.fn)}, {"dtype", write(instruction.dtype)}});
    if (instruction.fn == Fn::Operand) {
      json["operand"] = instruction.operand;
    } else if (instruction.fn != Fn::Scalar) {
      json["arguments"] = instruction.arguments;
      if (instruction.fn == Fn::Custom) json["code"] = instruction.code;
    } else if (const auto* size = std::get_if<Size>(&instruction.scalar)) {
      json["size"] = write(*size);
    } else {
      json["float"] = write(std::get<double>(instruction.scalar));
    }
  }
  return instructions;
}

class Writer {
 public:
  Json graph(const Graph& graph) {
    Json json{{"version", kVersion}};
    for (const char* list : {"symbols", "counted", "guards", "weights", "nodes", "outputs"})
      json[list] = Json::array();
    for (const Symbol& symbol : graph.symbols) {
      json["symbols"].push_back({{"name", symbol.name}, {"min", symbol.min}, {"max", symbol.max}});
    }
    for (const Guard& guard : graph.guards) {
      json["guards"].push_back({{"margin", write(guard.condition.margin)}, {"text", guard.text}});
    }
    for (const Weight& weight : graph.weights) {
      json["weights"].push_back({{"names", weight.names},
                                 {"dtype", write(weight.dtype)},
                                 {"shape", weight.shape},
                                 {"swappable", weight.swappable}});
    }
    for (const auto& nodes : {graph.inputs, topological_order(graph)}) {
      for (const Value& value : nodes) {
        if (ids_.emplace(value.get(), ids_.size()).second) json["nodes"].push_back(node(*value));
      }
    }
    json["inputs"] = ids(graph.inputs);
    json["checks"] = ids(graph.checks);
    for (const auto& [symbol, bound, count] : graph.counted) {
      json["counted"].push_back({{"name", symbol.name},
                                 {"min", symbol.min},
                                 {"max", symbol.max},
                                 {"bound", write(bound)},
                                 {"node", ids_.at(count.get())}});
    }
    for (const Output& output : graph.outputs) {
      json["outputs"].push_back({{"name", output.name}, {"node", ids_.at(output.value.get())}});
    }
    return json;
  }

 private:
  Json ids(const std::vector<Value>& values) const {
    Json json = Json::array();
    for (const Value& value : values) json.push_back(ids_.at(value.get()));
    return json;
  }

  Json node(const Node& node) const {
    Json json{{"op", name_of(node.op)},
              {"inputs", ids(node.inputs)},
              {"dtype", write(node.dtype)},
              {"shape", write(node.shape)},
              {"layers", node.layers}};
    const auto add = [&](const char* name, const auto& value) { json[name] = write(value); };
    std::visit([&](const auto& op) { for_each_attribute(op, add); }, node.op);
    if (!node.overflow.empty()) json["overflow"] = node.overflow;
    if (!node.epilogue.expr.empty()) {
      json["epilogue"] = {{"expr", write(node.epilogue.expr)}, {"operands", ids(node.epilogue.operands)}};
    }
    return json;
  }

  std::unordered_map<const Node*, size_t> ids_;
};

[[noreturn]] void unknown(const Json& name) {
  fail(ErrorKind::File, "the stored graph uses {}, which this version of Ingot lacks; upgrade it",
       name.dump());
}

template <class Enum>
Enum named(const Json& name, Enum last) {
  for (int i = 0; i <= static_cast<int>(last); ++i) {
    if (name == to_string(static_cast<Enum>(i))) return static_cast<Enum>(i);
  }
  unknown(name);
}

template <size_t index = 0>
Op named_op(const Json& name) {
  if constexpr (index == std::variant_size_v<Op>) {
    unknown(name);
  } else {
    const Op op(std::in_place_index<index>);
    return name == name_of(op) ? op : named_op<index + 1>(name);
  }
}

class Reader {
 public:
  Graph graph(const Json& json) {
    if (json.at("version") != kVersion) {
      fail(ErrorKind::File, "the stored graph has version {}, and this Ingot reads version {}; upgrade it",
           json.at("version").dump(), kVersion);
    }
    for (const Json& x : json.at("symbols"))
      graph_.symbols.push_back({x.at("name"), x.at("min"), x.at("max")});
    symbols_ = graph_.symbols;
    for (const Json& x : json.at("counted")) symbols_.push_back({x.at("name"), x.at("min"), x.at("max")});
    for (const Json& x : json.at("guards"))
      graph_.guards.push_back({{get<Size>(x.at("margin"))}, x.at("text")});
    for (const Json& x : json.at("weights")) {
      graph_.weights.push_back({x.at("names"), get<DType>(x.at("dtype")), x.at("shape"), x.at("swappable")});
    }
    for (const Json& x : json.at("nodes")) nodes_.push_back(node(x));
    graph_.inputs = get<std::vector<Value>>(json.at("inputs"));
    graph_.checks = get<std::vector<Value>>(json.at("checks"));
    for (const Json& x : json.at("counted")) {
      const Symbol& symbol = symbols_[graph_.symbols.size() + graph_.counted.size()];
      graph_.counted.push_back({symbol, get<Size>(x.at("bound")), get<Value>(x.at("node"))});
    }
    for (const Json& x : json.at("outputs"))
      graph_.outputs.push_back({x.at("name"), get<Value>(x.at("node"))});
    verify(graph_);
    return std::move(graph_);
  }

 private:
  template <class T>
  T get(const Json& json) const {
    T value{};
    read(json, value);
    return value;
  }

  template <class T>
  void read(const Json& json, T& value) const {
    json.get_to(value);
  }

  template <class T>
  void read(const Json& json, std::vector<T>& values) const {
    for (const Json& element : json) values.push_back(get<T>(element));
  }

  void read(const Json& json, Size& size) const { size = parse_size(json.get<std::string>(), symbols_); }
  void read(const Json& json, Value& value) const { value = nodes_.at(json.get<size_t>()); }
  void read(const Json& json, Expr& expr) const { read(json, expr.instructions); }
  static void read(const Json& json, DType& dtype) { dtype = parse_dtype(json.get<std::string>()); }
  static void read(const Json& json, Reduction& kind) { kind = named(json, Reduction::ArgMax); }
  static void read(const Json& json, Merge& kind) { kind = named(json, Merge::Max); }
  static void read(const Json& json, op::Normalize::Kind& kind) {
    kind = named(json, op::Normalize::Kind::LogSoftmax);
  }
  static void read(const Json& json, op::Attention::Zeroed& zeroed) {
    zeroed = named(json, op::Attention::Zeroed::All);
  }
  static void read(const Json& json, double& value) {
    value = json.is_string() ? std::stod(json.get<std::string>()) : json.get<double>();
  }

  void read(const Json& json, Instruction& instruction) const {
    instruction.fn = named(json.at("fn"), Fn::Select);
    read(json.at("dtype"), instruction.dtype);
    if (instruction.fn == Fn::Operand) {
      read(json.at("operand"), instruction.operand);
    } else if (instruction.fn != Fn::Scalar) {
      read(json.at("arguments"), instruction.arguments);
      if (instruction.fn == Fn::Custom) read(json.at("code"), instruction.code);
    } else {
      instruction.scalar =
          json.contains("size") ? Scalar(get<Size>(json.at("size"))) : get<double>(json.at("float"));
    }
  }

  Value node(const Json& json) const {
    Node node{.op = named_op(json.at("op"))};
    const auto field = [&](const char* name, auto& value) { read(json.at(name), value); };
    field("inputs", node.inputs);
    field("dtype", node.dtype);
    field("shape", node.shape);
    field("layers", node.layers);
    // An attribute that is newer than the file keeps its default.
    const auto optional = [&](const char* name, auto& value) {
      if (json.contains(name)) field(name, value);
    };
    std::visit([&](auto& op) { for_each_attribute(op, optional); }, node.op);
    optional("overflow", node.overflow);
    if (const auto epilogue = json.find("epilogue"); epilogue != json.end()) {
      read(epilogue->at("expr"), node.epilogue.expr);
      read(epilogue->at("operands"), node.epilogue.operands);
    }
    return make_node(std::move(node));
  }

  Graph graph_;
  std::vector<Symbol> symbols_;  // the counted ones too
  std::vector<Value> nodes_;
};

}  // namespace

std::string serialize(const Graph& graph) { return Writer().graph(graph).dump(); }

Graph deserialize(std::string_view text) {
  try {
    return Reader().graph(Json::parse(text));
  } catch (const std::exception& error) {
    fail(ErrorKind::File, "cannot read the stored graph: {}", error.what());
  }
}

}  // namespace ingot::ir
