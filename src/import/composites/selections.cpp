// Composites in which the data decides what the result holds.
#include <algorithm>
#include <unordered_map>

#include "import/composites/indexing.h"

namespace ingot::importer {
namespace {

// The dimension that counts the true elements of `mask`. One mask always gives the same.
Size count_of(const Value& mask, const Value& flags) {
  ir::Graph& graph = Scope::graph();
  const auto source = [](Value x) {
    while (x->is<ir::op::Reshape>()) x = x->inputs[0];
    return x;
  };
  for (const ir::Counted& counted : graph.counted) {
    const Value summed = source(source(counted.count)->inputs[0]);
    if (source(summed->inputs[0]) == source(mask)) return Size(counted.symbol);
  }
  const Size bound = product(mask->shape);
  std::string name = formatted("found_{}", graph.counted.size());
  const auto is_taken = [&](const Symbol& symbol) { return symbol.name == name; };
  while (std::ranges::any_of(graph.symbols, is_taken)) name += "_";
  graph.counted.push_back(
      {{name, 0, bound.max()}, bound, ir::reshape(ir::reduce(Reduction::Sum, flags, {0}), {})});
  return Size(graph.counted.back().symbol);
}

// A branch's results, computed such that nothing between them and `outer` faults unless `taken` holds.
std::vector<Value> only_if(const Term& taken, const Branch& branch, const std::vector<Value>& outer) {
  ir::Graph& graph = Scope::graph();
  const size_t first_check = graph.checks.size(), first_count = graph.counted.size();
  std::vector<Value> results = branch();
  std::vector<Value*> roots;
  for (size_t i = first_check; i < graph.checks.size(); ++i) roots.push_back(&graph.checks[i]);
  for (size_t i = first_count; i < graph.counted.size(); ++i) roots.push_back(&graph.counted[i].count);
  for (Value& result : results) roots.push_back(&result);

  ir::Graph side;
  for (const Value& value : outer) side.checks.push_back(value);
  std::unordered_map<Value, Value> replacements;
  for (const Value& node : topological_order(side)) replacements[node] = node;
  // `precision` may narrow what follows these, and would report its overflow.
  for (const Value& value : outer) {
    if (value->dtype == DType::F32 && !value->is_constant)
      replacements[value] = build(where(taken, value, 0), DType::F32);
  }
  for (const Value* root : roots) side.checks.push_back(*root);
  for (const Value& old : topological_order(side)) {
    if (replacements.contains(old)) continue;
    const ir::LayerScope scope(old->layers);
    ir::Node node = *old;
    for (Value& input : node.inputs) input = replacements.at(input);
    const bool gathers = node.is<ir::op::Gather>();
    for (size_t i = 1; gathers && i < node.inputs.size(); ++i)
      node.inputs[i] = build(where(taken, node.inputs[i], 0), node.inputs[i]->dtype);
    if (node.is<ir::op::Check>() || node.is<ir::op::CheckOffsets>())
      node.inputs[0] = build(where(taken, node.inputs[0], Term::boolean(node.is<ir::op::Check>())));
    replacements[old] = node.inputs == old->inputs ? old : ir::make_node(std::move(node));
  }
  for (Value* root : roots) *root = replacements.at(*root);
  return results;
}

}  // namespace

Value nonzero(const Value& x) {
  if (product(x->shape) == 0) return ir::full({0, x->rank()}, Size(0), DType::I64);
  const Value flags = flatten(build(as_type(as_type(x, DType::Bool), DType::I64), DType::I64), 0, -1);
  // The element with i true ones before it is the first at which their running count exceeds i.
  const Value found = ir::iota(count_of(x, flags));
  if (x->rank() == 0) return ir::full({found->shape[0], 0}, Size(0), DType::I64);
  const Term flat = unsqueeze(ir::search(running(Reduction::Sum, flags, 0), found), 1);
  Term coordinates = flat;
  Size stride = 1;
  for (int axis = x->rank() - 1; axis >= 0 && x->rank() > 1; --axis) {
    const Term digit = call(Fn::Fmod, {call(Fn::Div, {flat, stride}), x->shape[axis]});
    coordinates = where(is_equal(ir::iota(x->rank()), axis), digit, coordinates);
    stride = stride * x->shape[axis];
  }
  return build(coordinates);
}

std::vector<Value> either(const Value& condition, const Branch& if_true, const Branch& if_false,
                          const std::vector<Value>& outer) {
  const Value taken = ir::cast(reshape_to(condition, {}), DType::Bool);
  std::vector<Value> then = only_if(taken, if_true, outer);
  const std::vector<Value> otherwise = only_if(call(Fn::Not, {taken}), if_false, outer);
  if (then.size() != otherwise.size())
    refuse("one branch gives {} results, and the other {}", then.size(), otherwise.size());
  for (size_t i = 0; i < then.size(); ++i) {
    const Value &a = then[i], &b = otherwise[i];
    if (a->dtype != b->dtype || a->shape != b->shape) {
      refuse("result {} is {}{} on one branch and {}{} on the other; give both the same type and shape", i,
             a->dtype, a->shape, b->dtype, b->shape);
    }
    then[i] = build(where(taken, a, b), a->dtype);
  }
  return then;
}

}  // namespace ingot::importer
