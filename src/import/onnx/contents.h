// ONNX computes shapes, axes and options as small tensors. This works out their elements at import. It reads
// primitives rather than ONNX's operators, so every operator that is made of those few takes part.
#pragma once

#include <unordered_map>

#include "import/onnx/numbers.h"
#include "ir/scope.h"

namespace ingot::importer::onnx {

using ir::Value;
using Elements = std::vector<Number>;  // row-major

class Contents {
 public:
  static constexpr int64_t kMostElements = 1024;

  explicit Contents(ir::Graph& graph) : graph_(graph) {}

  Value add_weight(const std::string& name, const HostTensor& value, bool swappable);
  // Null if x is large, or depends on an input or on a weight that may still be replaced.
  const Elements* peek(const Value& x);
  // The same, but the weights that x depends on are fixed at their values.
  const Elements* read(const Value& x);
  // The one number that x holds throughout, if it is a literal or a weight. That weight is then fixed.
  std::optional<Number> uniform(const Value& x);
  // x as a literal if it holds one known number throughout, since passes see only into those.
  Value folded(const Value& x);

 private:
  struct Known {
    std::optional<Elements> elements;
    bool is_swappable = false;
  };
  const Known& evaluate(const Value& x);
  Known evaluate_node(const ir::Node& node) const;

  ir::Graph& graph_;
  std::unordered_map<std::string, size_t> weights_;  // their places in the graph
  std::unordered_map<Value, Known> known_;
};

// A tensor as an expression, if it is uniform or counts up from 0. Otherwise null.
Value as_literal(const HostTensor& tensor);
Value integer_vector(const Shape& sizes);

}  // namespace ingot::importer::onnx
