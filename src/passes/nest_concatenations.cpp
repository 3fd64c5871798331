// A concatenation that begins with all the parts of an earlier one, as in a dense block, takes that one as
// its first part. They then share one buffer, where each part is written once.
// The axis and the order of those parts must match, so it is exact.
#include <algorithm>

#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

void nest_concatenations(Graph& graph) {
  std::unordered_map<Value, std::pair<Value, Value>> latest;  // by first part: the old node, and the new
  rewrite(graph, [&](const Value& old, const Value& node) {
    if (!old->is<op::Concat>() || old->is_constant) return node;
    auto& [earlier, replacement] = latest[old->inputs[0]];
    Node nested = *node;
    if (earlier && earlier->op == old->op && earlier->inputs.size() < old->inputs.size() &&
        std::equal(earlier->inputs.begin(), earlier->inputs.end(), old->inputs.begin())) {
      nested.inputs.erase(nested.inputs.begin() + 1, nested.inputs.begin() + std::ssize(earlier->inputs));
      nested.inputs[0] = replacement;
    }
    earlier = old;
    return replacement = make_node(std::move(nested));
  });
}

}  // namespace ingot::passes
