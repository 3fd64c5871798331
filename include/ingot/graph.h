// Builds a model by hand. Operators have PyTorch's meaning, layouts and type promotion.
//
//   ingot::Graph graph;
//   const auto x = graph.input("x", ingot::DType::F32, {graph.dim("batch", 1, 64), 768});
//   graph.output("y", graph.gelu(graph.linear(x, graph.weight("fc.weight", weight))));
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "ingot/error.h"
#include "ingot/size.h"
#include "ingot/tensor.h"

namespace ingot {

namespace ir {
struct Graph;
struct Node;
}  // namespace ir

// A tensor in a Graph.
class Value {
 public:
  DType dtype() const;
  const Shape& shape() const;

  // For Ingot's own use.
  explicit Value(std::shared_ptr<const ir::Node> node) : node_(std::move(node)) {}
  const std::shared_ptr<const ir::Node>& ir() const { return node_; }

 private:
  std::shared_ptr<const ir::Node> node_;
};

// A tensor, an integer (which may be dynamic) or a floating-point number.
using Operand = std::variant<Value, int64_t, Size, double>;

struct ConvolutionOptions {
  std::array<int64_t, 2> stride{1, 1}, padding{0, 0}, dilation{1, 1};
  int64_t groups = 1;
};

// Axes may count from the end. Where sizes fit together only for some values of the dimensions, the compiled
// model checks that on every call.
class Graph {
 public:
  Graph();
  ~Graph();
  Graph(const Graph& other);
  Graph& operator=(const Graph& other);

  Size dim(const std::string& name, int64_t min, int64_t max);
  Value input(const std::string& name, DType dtype, const Shape& shape);
  // Weights can be replaced by name after compiling. One that has no value must be set before the first run.
  Value weight(const std::string& name, const HostTensor& value);
  Value weight(const std::string& name, DType dtype, const std::vector<int64_t>& shape);
  void output(const std::string& name, const Value& value);
  // Errors and profiles show the operators that follow under this name.
  void set_layer(const std::string& name);

  Value add(const Operand& a, const Operand& b);
  Value sub(const Operand& a, const Operand& b);
  Value mul(const Operand& a, const Operand& b);
  Value div(const Operand& a, const Operand& b);
  Value equal(const Operand& a, const Operand& b);
  Value less(const Operand& a, const Operand& b);
  Value where(const Value& condition, const Operand& then, const Operand& otherwise);
  Value cast(const Value& x, DType dtype);

  Value relu(const Value& x);
  Value gelu(const Value& x);
  Value silu(const Value& x);
  Value sigmoid(const Value& x);
  Value tanh(const Value& x);
  Value exp(const Value& x);
  Value log(const Value& x);
  Value sqrt(const Value& x);

  Value arange(const Size& length);
  Value reshape(const Value& x, const Shape& shape);  // one size may be -1
  Value permute(const Value& x, const std::vector<int>& order);
  // As Python's x[start:end:step] along one axis.
  Value slice(const Value& x, int axis, const std::optional<Size>& start, const std::optional<Size>& end,
              int64_t step = 1);
  Value concat(const std::vector<Value>& parts, int axis);
  Value embedding(const Value& indices, const Value& table);

  Value sum(const Value& x, const std::vector<int>& axes, bool keep_dims = false);
  Value mean(const Value& x, const std::vector<int>& axes, bool keep_dims = false);
  Value max(const Value& x, const std::vector<int>& axes, bool keep_dims = false);
  Value argmax(const Value& x, int axis, bool keep_dims = false);
  Value softmax(const Value& x, int axis = -1);

  using Optional = std::optional<Value>;
  // Over the last axis.
  Value layer_norm(const Value& x, const Optional& weight = {}, const Optional& bias = {},
                   double epsilon = 1e-5);
  Value rms_norm(const Value& x, const Optional& weight = {}, double epsilon = 1e-6);
  // x is [batch, channels, ...].
  Value group_norm(const Value& x, int64_t groups, const Optional& weight = {}, const Optional& bias = {},
                   double epsilon = 1e-5);
  Value batch_norm(const Value& x, const Value& mean, const Value& variance, const Optional& weight = {},
                   const Optional& bias = {}, double epsilon = 1e-5);

  Value matmul(const Value& a, const Value& b);
  Value linear(const Value& x, const Value& weight, const Optional& bias = {});  // weight is [out, in]
  // x is [batch, channels, height, width].
  Value conv2d(const Value& x, const Value& weight, const Optional& bias = {},
               const ConvolutionOptions& options = {});
  Value max_pool2d(const Value& x, int64_t size, int64_t stride, int64_t padding = 0);
  Value avg_pool2d(const Value& x, int64_t size, int64_t stride, int64_t padding = 0);
  // q, k and v are [batch, heads, length, head size]. A boolean mask is true where a query sees a key; a
  // floating-point one is added to the scores. The default scale is 1/sqrt(head size).
  Value attention(const Value& q, const Value& k, const Value& v, const Optional& mask = {},
                  bool causal = false, std::optional<double> scale = {});

  // For Ingot's own use.
  const ir::Graph& ir() const;
  ir::Graph& ir();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

std::string to_string(const Graph& graph);

}  // namespace ingot
