// Where only a slice of a linear layer's rows is used, as by a classifier of the first token or the logits of
// the last, only those rows are computed. The slice moves back through linear layers, norms and pointwise
// work, as far as nothing else reads them.
#include <algorithm>

#include "passes/rewrite.h"

namespace ingot::passes {

using namespace ir;

namespace {

// Of a tensor's elements as [any, length, inner], those from `start` on along the middle.
struct Cut {
  Size length, inner, start, count;
  bool operator==(const Cut&) const = default;
};

// A slice that keeps more would not pay for the fusions that it may part.
std::optional<Cut> cut_by(const Node& node) {
  const auto* slice = node.as<op::Slice>();
  if (slice == nullptr || slice->step != 1) return std::nullopt;
  const Size &length = node.inputs[0]->shape[slice->axis], &count = node.shape[slice->axis];
  if (product(node.shape) == 0 || 2 * count.max() > length.max()) return std::nullopt;
  return Cut{length, product({node.shape.begin() + slice->axis + 1, node.shape.end()}), slice->start, count};
}

// A cut that lies within one axis, which is then [before, length, after].
struct Place {
  int axis;
  Size before, after;
};

std::optional<Place> place_of(const Cut& cut, const Shape& shape) {
  std::optional<Size> after = cut.inner;
  for (int axis = static_cast<int>(shape.size()); after && axis-- > 0;
       after = exact_div(*after, shape[axis])) {
    if (const auto before = exact_div(shape[axis], cut.length * *after)) return Place{axis, *before, *after};
  }
  return std::nullopt;
}

// What a node needs of each input, if it can be computed for a cut alone. A null entry is the whole.
std::optional<std::vector<std::optional<Cut>>> needs_of(const Node& node, const Cut& cut) {
  const std::vector<std::optional<Cut>> same(node.inputs.size(), cut);
  if (node.is<op::Reshape>()) return same;
  const std::optional<Place> place = place_of(cut, node.shape);
  if (!place || node.is_constant) return std::nullopt;
  const auto* norm = node.as<op::Normalize>();
  if (node.is<op::Pointwise>() || (norm != nullptr && !norm->axes.empty() && norm->axes[0] > place->axis))
    return same;
  if (!node.is<op::MatMul>() || node.rank() != 2 || place->axis != 0 || node.inputs[0]->shape[1] == 0)
    return std::nullopt;
  return {{Cut{cut.length, place->after * node.inputs[0]->shape[1], cut.start, cut.count}, std::nullopt}};
}

// The nodes whose users all want the same cut.
std::unordered_map<Value, Cut> find_cuts(const Graph& graph) {
  std::unordered_map<Value, std::optional<Cut>> wanted;
  const auto want = [&](const Value& x, const std::optional<Cut>& cut) {
    if (const auto [entry, is_new] = wanted.try_emplace(x, cut); !is_new && entry->second != cut)
      entry->second.reset();
  };
  for (const Value& root : roots_of(graph)) want(root, std::nullopt);
  std::unordered_map<Value, Cut> cuts;
  const std::vector<Value> order = topological_order(graph);
  for (auto at = order.rbegin(); at != order.rend(); ++at) {
    const Value& node = *at;
    const std::optional<Cut> cut = wanted.at(node);
    const auto needs = cut ? needs_of(*node, *cut) : std::nullopt;
    if (cut && needs) cuts.emplace(node, *cut);
    for (size_t i = 0; i < node->inputs.size(); ++i)
      want(node->inputs[i], needs ? (*needs)[i] : cut_by(*node));
  }
  return cuts;
}

Shape shape_after(const Cut& cut, const Place& place, Shape shape) {
  shape[place.axis] = place.before * cut.count * place.after;
  return shape;
}

Value take(const Value& x, const Cut& cut, const Place& place) {
  Shape parts = x->shape;
  parts[place.axis] = place.after;
  parts.insert(parts.begin() + place.axis, {place.before, cut.length});
  return slice(reshaped(x, parts), place.axis + 1, cut.start, cut.count);
}

}  // namespace

void hoist_slices(Graph& graph) {
  if (!graph.counted.empty()) return;
  const std::unordered_map<Value, Cut> cuts = find_cuts(graph);
  // Beside the whole nodes, which nothing reaches in the end. Their shapes are free.
  std::unordered_map<Value, Value> parts;
  const auto has_part = [&](const Value& x) { return parts.contains(x); };
  rewrite(graph, [&](const Value& old, const Value& node) {
    if (old->is<op::Slice>() && has_part(old->inputs[0]))
      return reshaped(parts.at(old->inputs[0]), old->shape);
    const bool is_product = old->is<op::MatMul>();
    if (!cuts.contains(old) || !(is_product || std::ranges::any_of(old->inputs, has_part))) return node;
    if (old->is<op::Reshape>()) return parts.emplace(old, parts.at(old->inputs[0])), node;
    const Cut& cut = cuts.at(old);
    const Place place = place_of(cut, old->shape).value();
    Node part = *node;
    part.shape = shape_after(cut, place, old->shape);
    for (size_t i = 0; i < (is_product ? 1 : part.inputs.size()); ++i) {
      Value& input = part.inputs[i];
      input = reshaped(has_part(old->inputs[i]) ? parts.at(old->inputs[i]) : take(input, cut, place),
                       shape_after(cut, place, input->shape));
    }
    parts.emplace(old, make_node(std::move(part)));
    return node;
  });
}

}  // namespace ingot::passes
