// Building a graph often needs sizes to agree that Size cannot show to. That adds a guard to the graph.
#pragma once

#include "ir/build.h"
#include "ir/rules.h"

namespace ingot::ir {

// While it lives, nodes and guards that this thread makes belong to this layer of this graph.
class Scope {
 public:
  Scope(Graph& graph, const std::string& layer);
  ~Scope();

  static Graph& graph();

 private:
  LayerScope layer_;
  Graph* outer_;
};

bool is_counted(const Graph& graph, const Size& size);  // whether it depends on the data

// Refuses the graph if the condition never holds, and has each call check it unless it always does.
void add_guard(Graph& graph, const Guard& guard);
// The same for the current layer. `text` states the condition: "seq <= 512".
void require(const Condition& condition, const std::string& text);
void require_equal(const Size& a, const Size& b);

// Records that an input's axis had this size in the example, if that tells the value of one symbol.
void set_example(Graph& graph, const Size& size, int64_t value);

// x, with its sizes required to equal these, and then written as these.
Value conform(const Value& x, int axis, const Size& size);
Value conform(Value x, const Shape& shape);

Shape joined(Shape first, const Shape& second);

// Broadcasting. As in a trace, a dynamic size is never taken to be the 1 that grows.
Shape common_shape(const Shape& a, const Shape& b);
Value broadcast_to(Value x, const Shape& shape);

}  // namespace ingot::ir
