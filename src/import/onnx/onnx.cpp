#include "import/onnx/onnx.h"

#include "import/onnx/quantized.h"

namespace ingot::importer::onnx {
namespace {

using Rows = std::map<std::string, Row, std::less<>>;

const Rows& all_rows() {
  static const Rows rows = [] {
    Rows found;
    for (const auto table : {pointwise_rows, shape_rows, creation_rows, indexing_rows, reduction_rows,
                             layer_rows, window_rows, resize_rows, attention_rows, recurrent_rows,
                             quantized_rows, quantized_weight_rows, detection_rows, sequence_rows}) {
      for (const Row& row : table()) {
        for (const std::string& name : words_of(row.name))
          if (!found.emplace(name, row).second) fail(ErrorKind::Internal, "{} has two rows", name);
      }
    }
    return found;
  }();
  return rows;
}

}  // namespace

std::map<std::string, std::vector<std::string>> supported_operators() {
  std::map<std::string, std::vector<std::string>> operators;
  for (const auto& [name, row] : all_rows()) operators[name] = words_of(row.attributes);
  return operators;
}

DType dtype_of(int64_t code) {
  using enum DType;
  static const std::map<int64_t, DType> kTypes{{1, F32},  {2, U8},    {3, I8},   {5, I16},
                                               {6, I32},  {7, I64},   {9, Bool}, {10, F16},
                                               {11, F64}, {16, BF16}, {17, F8}};
  static const std::vector<std::string> kNames = words_of(
      "undefined - - - uint16 - - - string - - - uint32 uint64 complex64 complex128 - - "
      "float8e4m3fnuz float8e5m2 float8e5m2fnuz uint4 int4 float4e2m1 float8e8m0 uint2 int2");
  if (const auto found = kTypes.find(code); found != kTypes.end()) return found->second;
  refuse(
      "the type {} is not supported; use bool, uint8, a signed integer of 8 bits or more, float8e4m3fn or a "
      "wider float",
      code >= 0 && code < std::ssize(kNames) ? kNames[code] : std::to_string(code));
}

Value Importer::add_initializer(const std::string& name, const HostTensor& value) {
  // Exporters store epsilons, scales and indices so. Passes and kernels need those as numbers.
  const bool is_scalar = value.shape.empty();
  const Value weight = contents_.add_weight(name, value, !is_scalar);
  return is_scalar ? as_literal(value) : weight;
}

Value Importer::add_nibbles(const std::string& name, const HostTensor& bytes,
                            const std::vector<int64_t>& shape, bool is_signed) {
  const Scope scope(graph_, name);
  const int64_t count = count_elements(shape);
  if (bytes.shape != std::vector{(count + 1) / 2})
    fail(ErrorKind::File, "{} bytes do not make {} of 4 bits", bytes.bytes(), shape);
  const Value all = unpacked(contents_.add_weight(name, bytes, true), 4);
  Value x = ir::reshape(narrow(all, 0, 0, count), {shape.begin(), shape.end()});
  if (is_signed) x = build(call(Fn::Xor, {as_type(x, DType::I8), 8}) - 8);
  return *origins_.nibbles.insert(x).first;
}

Value Importer::add_constant(const std::string& name, const HostTensor& value) {
  if (Value literal = as_literal(value)) return literal;
  Value weight = contents_.add_weight(name, value, false);
  constants_.push_back(weight->as<ir::op::Weight>()->name);
  return weight;
}

Argument::List Importer::add(const Node& node) {
  const Scope scope(graph_, node.layer);
  const auto row = all_rows().find(node.type);
  if (row == all_rows().end()) refuse("{} is not supported", node.type);
  const bool dequantizes = node.type == "DequantizeLinear";
  for (const Argument& input : node.inputs) {
    if (!dequantizes && input.is<Value>() && origins_.nibbles.contains(input.tensor()))
      refuse("the type {} is not supported here, only in the initializers that DequantizeLinear reads",
             input.tensor()->dtype == DType::I8 ? "int4" : "uint4");
  }
  Argument::List results = row->second.run(Reader(node, contents_, origins_));
  for (size_t i = results.size(); i < node.outputs.size(); ++i) {
    if (node.outputs[i]) refuse("its output {} is not supported; export the model for inference", i);
  }
  results.resize(node.outputs.size());
  for (Argument& result : results) {
    if (result.is<Value>()) result.value = contents_.folded(result.tensor());
  }
  if (dequantizes && !results.empty()) origins_.dequantizers.emplace(results[0].tensor(), node);
  return results;
}

std::optional<int64_t> Importer::settle(const Value& x, bool guarded, const std::string& layer) {
  const Scope scope(graph_, layer);
  if (is_float(x->dtype) || product(x->shape) != 1)
    refuse("expected one boolean or integer, not {}{}", x->dtype, x->shape);
  const Elements* elements = contents_.read(x);
  if (elements == nullptr) return std::nullopt;
  const Size& size = std::get<Size>(elements->front());
  if (size.is_constant()) return size.constant();
  SymbolValues largest;
  std::vector<std::string> sizes;
  for (const Symbol& symbol : size.symbols()) {
    const bool is_counted = !contains(graph_.symbols, symbol);
    if (is_counted || !guarded) return std::nullopt;
    largest[symbol.name] = symbol.max;
    sizes.push_back(formatted("{} is {}", symbol.name, symbol.max));
  }
  const int64_t value = size.evaluate(largest);
  require(equal(size, value), formatted("the branch that it takes where {}", join(sizes, " and ")));
  return value;
}

void Importer::finish() {
  std::unordered_set<std::string> unused(constants_.begin(), constants_.end());
  for (const Value& node : ir::topological_order(graph_)) {
    if (const auto* weight = node->as<ir::op::Weight>()) unused.erase(weight->name);
  }
  std::erase_if(graph_.weights, [&](const ir::Weight& weight) { return unused.contains(weight.names[0]); });
}

}  // namespace ingot::importer::onnx
