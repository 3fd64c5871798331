// Each F16 store that `precision` made reports a finite value that does not fit, with the layers to exempt.
// The model's own F16 stores are left alone: they overflow in PyTorch too, and often harmlessly, as masks do.

#include "base/format.h"
#include "passes/layer_patterns.h"
#include "passes/rewrite.h"
#include "passes/wide_values.h"

namespace ingot::passes {

using namespace ir;

namespace {

bool can_overflow(const Node& node) {
  if (node.dtype != DType::F16 || node.is_leaf() || node.is<op::Custom>()) return false;
  if (!node.epilogue.expr.empty()) return true;
  if (only_copies(node) || node.is<op::Attention>() || node.is<op::Overwrite>()) return false;
  if (const auto* norm = node.as<op::Normalize>()) return norm->kind == op::Normalize::Kind::LogSoftmax;
  return !node.is<op::Gather>() || node.inputs[0]->dtype != DType::F16;
}

// A product rounds its operands, so it is the one to exempt. For any other reader, the writer will do.
void add_remedies(const Value& x, const Users& users, std::vector<std::string>& layers) {
  for (const Value& user : users.of(x)) {
    if (user && only_copies(*user) && user->epilogue.expr.empty()) {
      add_remedies(user, users, layers);
    } else if (user && factors_of(*user) > 0 && !user->layers.empty() && contains(user->inputs, x)) {
      add_layers(layers, {user->layers.front()});
    }
  }
}

std::string message_for(const Value& node, const Users& users, const LayerFamilies& families) {
  std::vector<std::string> layers, patterns;
  add_remedies(node, users, layers);
  if (layers.empty() && !node->layers.empty()) layers = {node->layers.back()};
  for (const std::string& layer : layers) add_layers(patterns, {"'" + families.of(layer) + "'"});
  return formatted("a {} does not fit float16, which ends at 65504; {}compile with precision 'bf16'",
                   node->is_constant ? "weight" : "value",
                   patterns.empty() ? "" : formatted("add {} to keep_fp32, or ", join(patterns, " and ")));
}

// Only the store may round, or it would see an infinity where the value was finite.
void drop_rounding(Expr& expr) {
  for (Instruction& instruction : expr.instructions) {
    if (instruction.fn == Fn::Cast && instruction.dtype == DType::F16) instruction.dtype = DType::F32;
  }
}

}  // namespace

void check_overflow(Graph& graph, const std::set<std::string>& narrowed) {
  const Users users(graph);
  const LayerFamilies families(graph);
  rewrite(graph, [&](const Value& old, const Value& node) {
    if (!can_overflow(*node) || !is_in_layers(*node, narrowed)) return node;
    Node checked = *node;
    checked.overflow = message_for(old, users, families);
    drop_rounding(checked.expr());
    return make_node(std::move(checked));
  });
}

}  // namespace ingot::passes
