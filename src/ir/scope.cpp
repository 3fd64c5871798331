#include "ir/scope.h"

#include <algorithm>
#include <utility>

namespace ingot::ir {
namespace {

thread_local Graph* current_graph = nullptr;

// Bounds often cannot show it, and a check on the device costs two launches. So one short range is tried out.
bool holds_throughout(const Condition& condition) {
  constexpr int64_t kMostTried = 1 << 17;
  const std::vector<Symbol> symbols = condition.margin.symbols();
  if (symbols.size() != 1 || symbols[0].max > kMostTried) return false;
  SymbolValues values;
  try {
    for (int64_t& value = values[symbols[0].name] = symbols[0].min; value <= symbols[0].max; ++value) {
      if (!condition.holds(values)) return false;
    }
  } catch (const Error&) {  // it divides by zero there
    return false;
  }
  return true;
}

// Only the run knows a size that depends on the data.
void add_check(Graph& graph, const Guard& guard) {
  if (holds_throughout(guard.condition)) return;
  const Value holds =
      apply(Fn::LessEqual, {full({}, Size(0), DType::I64), full({}, guard.condition.margin, DType::I64)});
  graph.checks.push_back(
      checked(holds, formatted("with the sizes that this data gives, the model needs {}", guard.text)));
}

}  // namespace

Scope::Scope(Graph& graph, const std::string& layer)
    : layer_(layer.empty() ? std::vector<std::string>{} : std::vector{layer}),
      outer_(std::exchange(current_graph, &graph)) {}
Scope::~Scope() { current_graph = outer_; }
Graph& Scope::graph() { return *current_graph; }

bool is_counted(const Graph& graph, const Size& size) {
  return std::ranges::any_of(graph.counted,
                             [&](const Counted& x) { return contains(size.symbols(), x.symbol); });
}

void add_guard(Graph& graph, const Guard& guard) {
  if (guard.condition.always()) return;
  if (guard.condition.never()) {
    fail(ErrorKind::Compile, "the model needs {}, which no size in its ranges gives; widen them", guard.text);
  }
  if (is_counted(graph, guard.condition.margin)) return add_check(graph, guard);
  const auto same = [&](const Guard& other) { return other.condition.margin == guard.condition.margin; };
  if (std::ranges::none_of(graph.guards, same)) graph.guards.push_back(guard);
}

void require(const Condition& condition, const std::string& text) {
  if (condition.never()) refuse("it needs {}, which never holds", text);
  const std::vector<std::string>& layers = LayerScope::current();
  add_guard(*current_graph,
            {condition, layers.empty() ? text : formatted("{} (layer '{}')", text, layers[0])});
}

void require_equal(const Size& a, const Size& b) {
  if (a != b) require(equal(a, b), formatted("{} == {}", a, b));
}

void set_example(Graph& graph, const Size& size, int64_t value) {
  const std::vector<Symbol> symbols = size.symbols();
  if (symbols.size() != 1) return;
  const Symbol& symbol = symbols[0];
  const auto at = [&](int64_t x) { return size.evaluate({{symbol.name, x}}); };
  const int64_t step = at(symbol.min + 1) - at(symbol.min);
  const int64_t solved = symbol.min + (value - at(symbol.min)) / std::max<int64_t>(step, 1);
  if (solved >= symbol.min && solved <= symbol.max && at(solved) == value)
    graph.example.try_emplace(symbol.name, solved);
}

Value conform(const Value& x, int axis, const Size& size) {
  if (x->shape[axis] == size) return x;
  if (equal(x->shape[axis], size).never()) refuse("axis {} of {} must have size {}", axis, x->shape, size);
  require_equal(x->shape[axis], size);
  return slice(x, axis, 0, size);
}

Value conform(Value x, const Shape& shape) {
  if (x->shape.size() != shape.size()) refuse("a tensor of shape {} must have shape {}", x->shape, shape);
  for (int axis = 0; axis < x->rank(); ++axis) x = conform(x, axis, shape[axis]);
  return x;
}

Shape joined(Shape first, const Shape& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Shape common_shape(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return common_shape(b, a);
  Shape shape = a;
  auto common = shape.end() - std::ssize(b);
  for (const Size& size : b) {
    if (*common == 1) *common = size;
    if (size != 1 && equal(size, *common).never()) refuse("shapes {} and {} do not broadcast", a, b);
    ++common;
  }
  return shape;
}

Value broadcast_to(Value x, const Shape& shape) {
  if (x->shape.size() > shape.size()) refuse("shape {} does not broadcast to {}", x->shape, shape);
  const size_t added = shape.size() - x->shape.size();
  for (int axis = 0; axis < x->rank(); ++axis) {
    if (x->shape[axis] != 1) x = conform(x, axis, shape[added + axis]);
  }
  return broadcast(x, shape);
}

}  // namespace ingot::ir
