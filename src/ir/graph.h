#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/condition.h"
#include "base/lists.h"
#include "ir/ops.h"

namespace ingot::ir {

struct Node;
// Nodes are immutable and have one result each. A pass builds new ones; what no output reaches is gone.
using Value = std::shared_ptr<const Node>;

// Pointwise work done on a node's result before it is rounded and stored. Operand 0 of `expr` is that result;
// operand i + 1 is operands[i], which has the node's shape.
struct Epilogue {
  Expr expr;
  std::vector<Value> operands;
};

struct Node {
  Op op;
  std::vector<Value> inputs;
  // The type that is stored. Among F16, BF16 and F32 it is free of the inputs' types, except for views, Pad
  // and Concat. With an epilogue it is the type of the epilogue's value.
  DType dtype = DType::F32;
  Shape shape;
  Epilogue epilogue;
  std::vector<std::string> layers;  // the user's layers that it came from, the main one first
  // If not empty, a finite result that F16 rounds to infinity is an error of the run, with this message.
  std::string overflow;

  // Set by make_node: no input and no dynamic size reaches it, so it can be computed when weights are set.
  bool is_constant = false;

  int rank() const { return static_cast<int>(shape.size()); }
  template <class T>
  const T* as() const {
    return std::get_if<T>(&op);
  }
  template <class T>
  bool is() const {
    return std::holds_alternative<T>(op);
  }
  bool is_view() const {
    return is<op::Reshape>() || is<op::Permute>() || is<op::Slice>() || is<op::Broadcast>();
  }
  bool is_leaf() const { return is<op::Input>() || is<op::Weight>() || is<op::Iota>(); }
  // The expression of a pointwise node, and of any other its epilogue's.
  const Expr& expr() const { return is<op::Pointwise>() ? as<op::Pointwise>()->expr : epilogue.expr; }
  Expr& expr() { return const_cast<Expr&>(std::as_const(*this).expr()); }
  std::vector<Value> operands() const;  // the inputs, then the epilogue's
};

// Checks a node against its primitive's rules, and gives it the current LayerScope's layers if it has none.
Value make_node(Node node);

void add_layers(std::vector<std::string>& layers, const std::vector<std::string>& more);  // each once

// While it lives, nodes made on this thread belong to these layers, and errors name the first.
class LayerScope {
 public:
  explicit LayerScope(std::vector<std::string> layers);
  ~LayerScope();
  LayerScope(const LayerScope&) = delete;
  LayerScope& operator=(const LayerScope&) = delete;

  static const std::vector<std::string>& current();

 private:
  std::vector<std::string> outer_;
};

struct Weight {
  std::vector<std::string> names;  // tied weights have several
  DType dtype = DType::F32;
  std::vector<int64_t> shape;
  bool swappable = true;  // false for lifted constants and buffers outside the state_dict
  HostTensor value;       // its data is null while unset
};

struct Output {
  std::string name;
  Value value;
};

// A dimension that the run itself works out, such as the number of real tokens. Memory is laid out for
// `bound`, and kernels read `count` to skip the rest. So nothing may be computed across such an axis, except
// by the primitives that take offsets, and no output has one. Importers are free of both limits, since
// passes::bound_counted removes their dimensions before any other pass runs.
struct Counted {
  Symbol symbol;
  Size bound;
  Value count;  // one I32
};

// A dimension that differs from one element of the batch to the next. Nodes have it as if they were padded,
// [batch, length, ...], until passes::pack_jagged makes them [tokens, ...]. Until then they read stand-ins:
// input nodes of that shape, named as the real ones.
struct Jagged {
  Symbol length;
  Size tokens;
  Value offsets;  // an input
};

// A tensor that lives from one run to the next. Its sizes hold from a reset until the next one.
struct State {
  Value now;          // an op::Input, which Graph::inputs does not list
  Value next;         // null if the run leaves it as it is
  std::string first;  // the weight that a reset copies; empty for zeros

  const std::string& name() const { return now->as<op::Input>()->name; }
};

struct Graph {
  std::vector<Symbol> symbols;  // those that the shapes of inputs and state give, and the jagged one
  std::vector<Guard> guards;
  std::vector<Value> inputs;    // op::Input nodes, used or not
  std::vector<Weight> weights;  // used or not, so that a whole checkpoint can be set
  std::vector<Output> outputs;
  std::vector<State> states;
  std::vector<Counted> counted;
  std::vector<Value> checks;  // computed for their faults alone
  std::optional<Jagged> jagged;
  SymbolValues example;  // sizes that a call is likely to have, for some symbols. Only speed depends on them
  // Nothing that matters comes from a query whose mask hides every key, as it does at a prompt's padding.
  bool ignores_padded_queries = false;
};

// What a run is given: the inputs, then the state.
std::vector<Value> leaves_of(const Graph& graph);
// What must be computed: the counts, the checks, the outputs, then the next state.
std::vector<Value> roots_of(const Graph& graph);
// Replaces each of those.
void map_roots(Graph& graph, const std::function<Value(const Value&)>& map);
// The nodes that the roots need, in their order and each after its operands. It depends on structure alone.
std::vector<Value> topological_order(const Graph& graph);
// The Overwrite nodes that can change their state where it lies, since nothing else reads what it held.
std::vector<Value> overwrites_in_place(const Graph& graph);
// What make_node cannot see: every input, weight and symbol is declared, and names are unique.
void verify(const Graph& graph);
std::string to_string(const Graph& graph);

// JSON with a version of its own, without the weights' values.
std::string serialize(const Graph& graph);
Graph deserialize(std::string_view text);

}  // namespace ingot::ir
