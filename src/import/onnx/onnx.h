// The operators of ONNX's default domain, in their versions from opset 11 on, and others as "domain::Type".
#pragma once

#include <map>
#include <unordered_set>

#include "import/onnx/contents.h"
#include "import/operation.h"

namespace ingot::importer::onnx {

// One node, as plain data.
struct Node {
  std::string type;
  int version = 0;        // the opset in which the operator last changed
  Argument::List inputs;  // a tensor, a list for a sequence, or none
  std::map<std::string, Argument, std::less<>> attributes;
  std::vector<bool> outputs;  // whether each is used
  std::string layer;
};

// What values stand for in the model, where their nodes do not show it.
struct Origins {
  std::unordered_set<Value> nibbles;
  std::unordered_map<Value, Node> dequantizers;  // by their results
};

// The supported operators, each with the attributes that it knows.
std::map<std::string, std::vector<std::string>> supported_operators();
DType dtype_of(int64_t code);  // a TensorProto.DataType

// Builds one graph, which must outlive it.
class Importer {
 public:
  explicit Importer(ir::Graph& graph) : graph_(graph), contents_(graph) {}

  // A weight that can be replaced, unless it is a scalar or an operator turns out to need its elements.
  Value add_initializer(const std::string& name, const HostTensor& value);
  // One of int4 or uint4. Its weight is the vector of bytes that ONNX packs it in.
  Value add_nibbles(const std::string& name, const HostTensor& bytes, const std::vector<int64_t>& shape,
                    bool is_signed);
  Value add_constant(const std::string& name, const HostTensor& value);
  Argument::List add(const Node& node);  // the caller has checked its attributes against those known

  // For control flow, whose subgraphs the caller walks. This gives the value of a boolean or an integer, if
  // no tensor's data reaches it. With `guarded`, one that varies with the dimensions is taken as it is at
  // their largest, and every call checks that.
  std::optional<int64_t> settle(const Value& x, bool guarded, const std::string& layer);

  // Drops the constants that only shapes were made of. It comes last, once the graph has its outputs.
  void finish();

 private:
  ir::Graph& graph_;
  Contents contents_;
  Origins origins_;
  std::vector<std::string> constants_;
};

}  // namespace ingot::importer::onnx
