// Enumerations are stored by name, so a stored graph outlives changes to their order.
#include <cmath>
#include <unordered_map>

#include "base/json.h"
#include "ir/attributes.h"
#include "ir/graph.h"

namespace ingot::ir {
namespace {

constexpr int kVersion = 1;

void fields(auto& field, Graph& object) {
  INGOT_FIELDS(symbols, guards, weights, inputs, checks, counted, outputs);
}
void fields(auto& field, State& object) { INGOT_FIELDS(now, next, first); }
void fields(auto& field, Weight& object) { INGOT_FIELDS(names, dtype, shape, swappable); }
void fields(auto& field, Node& object) { INGOT_FIELDS(inputs, dtype, shape, layers); }
void fields(auto& field, Epilogue& object) { INGOT_FIELDS(expr, operands); }

void fields(auto& field, Output& output) {
  field("name", output.name);
  field("node", output.value);
}

void fields(auto& field, Counted& counted) {
  fields(field, counted.symbol);
  field("bound", counted.bound);
  field("node", counted.count);
}

// All but a scalar, whose key depends on its type.
void fields(auto& field, Instruction& object) {
  INGOT_FIELDS(fn, dtype);
  if (object.fn == Fn::Operand) field("operand", object.operand);
  if (arity(object.fn) != 0) field("arguments", object.arguments);
  if (object.fn == Fn::Custom) field("code", object.code);
}

template <class T>
concept HasFields = requires(int field, T& object) {
  fields(field, object);
};

class Writer {
 public:
  Json graph(const Graph& graph) {
    Json json{{"version", kVersion}, {"nodes", Json::array()}};
    for (const auto& nodes : {leaves_of(graph), topological_order(graph)}) {
      for (const Value& value : nodes) {
        if (ids_.emplace(value, ids_.size()).second) json["nodes"].push_back(node(*value));
      }
    }
    json.update(write(graph));
    json["states"] = write(graph.states);
    return json;
  }

 private:
  template <class T>
  Json write(const T& value) const {
    if constexpr (HasFields<T>) {
      Json json;
      const auto field = [&](const char* key, const auto& member) { json[key] = write(member); };
      fields(field, const_cast<T&>(value));  // the lists take mutable structs, for the reader's sake
      return json;
    } else if constexpr (std::is_enum_v<T> || std::is_same_v<T, Size>) {
      return to_string(value);
    } else {
      return value;
    }
  }

  template <class T>
  Json write(const std::vector<T>& values) const {
    return transformed(values, [&](const T& value) { return write(value); });
  }

  // JSON has no infinities and no NaN.
  static Json write(double value) {
    return std::isfinite(value) ? Json(value) : Json(formatted("{}", value));
  }
  Json write(const Value& value) const { return value ? Json(ids_.at(value)) : Json(); }
  Json write(const Expr& expr) const { return write(expr.instructions); }

  Json write(const Instruction& instruction) const {
    Json json = write<Instruction>(instruction);
    if (const auto* size = std::get_if<Size>(&instruction.scalar); instruction.fn == Fn::Scalar)
      json[size != nullptr ? "size" : "float"] =
          size != nullptr ? write(*size) : write(std::get<double>(instruction.scalar));
    return json;
  }

  Json node(const Node& node) const {
    Json json = write(node);
    json["op"] = name_of(node.op);
    const auto add = [&](std::string_view name, const auto& value) { json[name] = write(value); };
    std::visit([&](const auto& op) { for_each_attribute(op, add); }, node.op);
    if (!node.overflow.empty()) add("overflow", node.overflow);
    if (!node.epilogue.expr.empty()) add("epilogue", node.epilogue);
    return json;
  }

  std::unordered_map<Value, size_t> ids_;
};

[[noreturn]] void unknown(const Json& name) {
  fail(ErrorKind::File, "the stored graph uses {}, which this version of Ingot lacks; upgrade it",
       name.dump());
}

template <class Enum>
Enum named(const Json& name) {
  constexpr std::tuple kLastValues{Fn::Select, Reduction::ArgMax, Merge::Max, op::Normalize::Kind::LogSoftmax,
                                   op::Attention::Zeroed::All};
  for (int i = 0; i <= static_cast<int>(std::get<Enum>(kLastValues)); ++i) {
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
    for (const char* list : {"symbols", "counted"}) read(json.at(list), symbols_);
    for (const Json& x : json.at("nodes")) nodes_.push_back(node(x));
    auto graph = get<Graph>(json);
    for (const Json& state : json.value("states", Json::array())) {
      const Json& next = state.at("next");
      graph.states.push_back(
          {get<Value>(state.at("now")), next.is_null() ? nullptr : get<Value>(next), state.at("first")});
    }
    verify(graph);
    return graph;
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
    if constexpr (HasFields<T>) {
      const auto field = [&](const char* key, auto& member) { read(json.at(key), member); };
      fields(field, value);
    } else if constexpr (std::is_enum_v<T>) {
      value = named<T>(json);
    } else {
      json.get_to(value);
    }
  }

  template <class T>
  void read(const Json& json, std::vector<T>& values) const {
    for (const Json& element : json) values.push_back(get<T>(element));
  }

  void read(const Json& json, Size& size) const { size = parse_size(json.get<std::string>(), symbols_); }
  void read(const Json& json, Value& value) const { value = nodes_.at(json.get<size_t>()); }
  void read(const Json& json, Expr& expr) const { read(json, expr.instructions); }
  static void read(const Json& json, DType& dtype) { dtype = parse_dtype(json.get<std::string>()); }
  static void read(const Json& json, double& value) {
    value = json.is_string() ? std::stod(json.get<std::string>()) : json.get<double>();
  }

  void read(const Json& json, Instruction& instruction) const {
    read<Instruction>(json, instruction);
    if (instruction.fn != Fn::Scalar) return;
    instruction.scalar =
        json.contains("size") ? Scalar(get<Size>(json.at("size"))) : get<double>(json.at("float"));
  }

  Value node(const Json& json) const {
    Node node{.op = named_op(json.at("op"))};
    read(json, node);
    // An attribute that is newer than the file keeps its default.
    const auto optional = [&](std::string_view name, auto& value) {
      if (json.contains(name)) read(json.at(name), value);
    };
    std::visit([&](auto& op) { for_each_attribute(op, optional); }, node.op);
    optional("overflow", node.overflow);
    optional("epilogue", node.epilogue);
    return make_node(std::move(node));
  }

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
