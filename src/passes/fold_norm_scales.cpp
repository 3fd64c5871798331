// matmul(norm(x) * scale + shift, w) becomes matmul(norm(x), w * scale) + matmul(shift, w), where x comes
// from a matmul too. The bare norm then needs no launch: see codegen/fuse/fold_norms.cpp.
// It assumes that the scale and shift are finite, and the same for every row.
#include <algorithm>

#include "ir/rules.h"
#include "passes/norm_folding.h"
#include "passes/rewrite.h"
#include "passes/weight_units.h"

namespace ingot::passes {

using namespace ir;

namespace {

struct ScaledNorm {
  Value norm, result;
  Value scale, shift;  // fp32 vectors; either may be null
  std::vector<std::string> layers;
};

// Whether it will be the epilogue of a product that `suits`.
bool ends_product(const Value& x, const Users& users, bool (*suits)(const Node&), int depth = 6) {
  if (suits(*x)) return true;
  if (depth == 0 || !x->is<op::Pointwise>()) return false;
  return std::ranges::any_of(x->inputs, [&](const Value& input) {
    return users.only(input) == x && ends_product(input, users, suits, depth - 1);
  });
}

bool is_float_cast(const Value& x) {
  return x && x->is<op::Pointwise>() && mixes(x->dtype, DType::F32) && x->inputs.size() == 1 &&
         x->expr().all_of([](const Instruction& instruction) {
           return (instruction.fn == Fn::Operand || instruction.fn == Fn::Cast) &&
                  mixes(instruction.dtype, DType::F32);
         });
}

ScaledNorm scaling_of(const Value& norm, const Users& users) {
  ScaledNorm found{norm, norm, nullptr, nullptr, norm->layers};
  const auto take = [&](Fn fn, Value& constant) {
    while (is_float_cast(users.only(found.result))) found.result = users.only(found.result);
    if (!(constant = channel_constant(users.only(found.result), fn, found.result))) return;
    found.result = users.only(found.result);
    add_layers(found.layers, found.result->layers);
  };
  take(Fn::Mul, found.scale);
  take(Fn::Add, found.shift);
  return found;
}

// The linear layers that read the norm. Empty unless all else that does is one such layer's epilogue.
std::vector<Value> readers_of(const ScaledNorm& found, const Users& users) {
  const Size width = found.norm->shape.back();
  std::vector<Value> linears, pending{found.result};
  int epilogues = 0;
  while (!pending.empty()) {
    const Value x = pending.back();
    pending.pop_back();
    for (const Value& user : users.of(x)) {
      if (!user || x->shape.back() != width) return {};
      if (user->is<op::Reshape>()) {
        pending.push_back(user);
      } else if (is_linear(*user)) {
        // A table that is tied to an embedding would be held twice.
        const std::vector<Value>& sharers = users.of(user->inputs[1]);
        if (!std::ranges::all_of(sharers, [](const Value& each) { return each && each->is<op::MatMul>(); }))
          return {};
        linears.push_back(user);
      } else if (x->rank() != 2 || !user->is<op::Pointwise>() || !ends_product(user, users, is_linear) ||
                 ++epilogues > 1) {
        return {};
      }
    }
  }
  return linears;
}

bool is_foldable(const Value& node, const Users& users) {
  if (!is_foldable_norm(*node)) return false;
  const Value& x = node->inputs[0];
  const Value& source = x->is<op::Reshape>() ? x->inputs[0] : x;
  return source->rank() > 0 && source->shape.back() == x->shape.back() &&
         ends_product(source, users, can_store_moments);
}

bool gains(const std::vector<Value>& linears) {
  int64_t columns = 0;
  for (const Value& linear : linears) columns += linear->shape[1].constant();
  return !linears.empty() && linears[0]->shape[0].min() <= most_folded_rows(columns);
}

}  // namespace

void fold_norm_scales(Graph& graph) {
  const Users users(graph);
  std::unordered_map<Value, Value> current, bare_norms;
  std::unordered_map<Value, std::function<Value()>> replacements;
  // Constants that the match holds are nodes of the old graph, which this pass leaves as they are.
  for (const Value& node : topological_order(graph)) {
    if (!is_foldable(node, users)) continue;
    const ScaledNorm found = scaling_of(node, users);
    const std::vector<Value> linears = readers_of(found, users);
    if (!gains(linears) || found.result->dtype != node->inputs[0]->dtype) continue;
    replacements[found.result] = [&, found, rows = linears[0]->inputs[0]->shape] {
      const LayerScope scope(found.layers);
      const auto& norm = *found.norm->as<op::Normalize>();
      Value value = bare_norms[found.norm] =
          normalize(norm.kind, reshape(current.at(found.norm->inputs[0]), rows), {1}, norm.epsilon);
      if (found.scale) value = apply(Fn::Mul, {value, found.scale});
      if (found.shift) value = apply(Fn::Add, {value, found.shift});
      return reshape(stored_as(value, found.result->dtype), found.result->shape);
    };
    for (const Value& linear : linears) {
      const Value bias = channel_constant(users.only(linear), Fn::Add, linear);
      const Value result = bias ? users.only(linear) : linear;
      replacements[result] = [&, found, linear, bias, result] {
        const LayerScope scope(linear->layers);
        return stored_as(
            folded_linear(bare_norms.at(found.norm), found.scale, found.shift, linear->inputs[1], bias),
            result->dtype);
      };
    }
  }
  rewrite(graph, [&](const Value& old, const Value& node) {
    const auto found = replacements.find(old);
    return current[old] = found != replacements.end() ? found->second() : node;
  });
}

}  // namespace ingot::passes
