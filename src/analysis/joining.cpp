#include "analysis/joining.h"

#include <algorithm>

#include "analysis/independence.h"
#include "base/format.h"

namespace ingot::analysis {

using namespace ir;

namespace {

struct Refusal {
  std::string reason;
  int64_t progress = 0;  // how many nodes the proof got past
};

bool is_symbol(const Size& size) { return size.symbols().size() == 1 && size == Size(size.symbols()[0]); }
std::string symbol_of(const Size& size) { return size.symbols().at(0).name; }

class Planner {
 public:
  explicit Planner(const Graph& graph) : graph_(graph), order_(topological_order(graph)) {
    if (graph.counted.size() > 1) throw Refusal{"a size inside the model depends on the data"};
    if (graph.counted.size() == 1) packed_ = Size(graph.counted[0].symbol);
    if (!packed_ && find_offsets()) return;
    const auto leads = [](const Value& x) { return x->rank() > 0 && is_symbol(x->shape[0]); };
    const auto first = std::ranges::find_if(graph.inputs, leads);
    if (first == graph.inputs.end()) throw Refusal{"no input has a dynamic first dimension"};
    rows_ = (*first)->shape[0];
  }

  Joining plan(bool assumes_independence) const {
    const Premise unpadded{{rows_, std::nullopt, packed_}, nullptr, offsets_};
    Joining joining = describe(unpadded);
    try {
      prove(unpadded, "may mix the rows of a batch");
    } catch (const Refusal&) {
      if (!assumes_independence) throw;
      for (size_t i = 0; i < graph_.outputs.size(); ++i) {
        if (!joining.outputs[i].axis)
          throw Refusal{
              formatted("output '{}' lacks the dimension {}", graph_.outputs[i].name, joining.batch)};
      }
      return joining;
    }
    int64_t furthest = -1;
    for (const Premise& premise : ways_to_pad()) {
      try {
        Joining padded = describe(premise);
        prove(premise, formatted("may see padding along '{}'", padded.length));
        return padded;
      } catch (const Refusal& refusal) {
        if (refusal.progress > furthest) joining.padding_refusal = refusal.reason;
        furthest = std::max(furthest, refusal.progress);
      }
    }
    return joining;
  }

 private:
  bool find_offsets() {
    for (const Value& node : order_) {
      const auto* check = node->as<op::CheckOffsets>();
      if (check == nullptr || !node->inputs[0]->is<op::Input>() || !is_symbol(check->rows)) continue;
      const Size rows = node->shape[0] - 1;
      if ((!is_symbol(rows) && !is_symbol(rows + 1)) || symbol_of(rows) == symbol_of(check->rows)) continue;
      rows_ = rows;
      packed_ = check->rows;
      offsets_ = node->inputs[0];
      return true;
    }
    return false;
  }

  // Each other dynamic dimension of the inputs, first with no demand on requests, then with each mask.
  std::vector<Premise> ways_to_pad() const {
    const JoinedSizes unpadded(rows_, std::nullopt, packed_);
    Shape lengths;
    for (const Value& input : graph_.inputs) {
      for (const Size& size : input->shape) {
        if (is_symbol(size) && unpadded.is_fixed(size) && !contains(lengths, size)) lengths.push_back(size);
      }
    }
    std::vector<Premise> premises;
    for (const Size& length : lengths) {
      // remove_padding packs by one dimension, and the proof follows no padding through it along another.
      if (!graph_.counted.empty() && graph_.counted[0].bound != rows_ * length) continue;
      const JoinedSizes sizes(rows_, length, packed_);
      premises.push_back({sizes, nullptr, offsets_});
      for (const Value& input : graph_.inputs) {
        if (input->shape == Shape{rows_, length}) premises.push_back({sizes, input, offsets_});
      }
    }
    return premises;
  }

  static JoinedPort port_of(const JoinedSizes& sizes, const Shape& shape, const std::string& name) {
    JoinedPort port;
    std::vector<Factor> factors;
    for (int axis = 0; axis < std::ssize(shape); ++axis) {
      for (const Factor& factor : sizes.factors_of(shape, axis)) {
        factors.push_back(factor);
        if (factor.role != Role::Length) {
          port.axis = axis;
          port.is_packed = factor.role == Role::Packed;
        } else if (shape[axis] == sizes[Role::Length]) {
          port.padded.push_back(axis);
        } else {
          throw Refusal{formatted("{} has the shape {}, where the length is no axis by itself", name, shape)};
        }
      }
    }
    if (!sizes.explains(factors, shape))
      throw Refusal{formatted("{} has the shape {}, which does not split into requests", name, shape)};
    return port;
  }

  Joining describe(const Premise& premise) const {
    const JoinedSizes& sizes = premise.sizes;
    Joining joining{.batch = symbol_of(rows_), .most_rows = rows_.max()};
    if (offsets_) joining.tokens = symbol_of(packed_.value());
    if (const auto& length = sizes[Role::Length]) joining.length = symbol_of(*length);
    for (const Value& input : graph_.inputs) {
      const int index = static_cast<int>(joining.inputs.size());
      const std::string name = formatted("input '{}'", input->as<op::Input>()->name);
      if (input == premise.mask) joining.mask = index;
      if (input == offsets_) joining.offsets = index;
      const JoinedPort& port =
          joining.inputs.emplace_back(input == offsets_ ? JoinedPort{0} : port_of(sizes, input->shape, name));
      if (port.axis > 0)
        throw Refusal{formatted("{} has {} elsewhere than as its first dimension", name, joining.batch)};
      if (!port.axis && !port.padded.empty())
        throw Refusal{formatted("{} has {} but not {}", name, joining.length, joining.batch)};
    }
    for (const auto& [name, value] : graph_.outputs)
      joining.outputs.push_back(port_of(sizes, value->shape, formatted("output '{}'", name)));
    return joining;
  }

  void prove(const Premise& premise, const std::string& fault) const {
    const Independence facts(graph_, premise);
    const auto refuse_at = [&](const Value& x) {
      const Value cause = facts.cause_of(x);
      const std::string name = name_of(cause->op);
      const std::string layer = cause->layers.empty() ? "" : formatted(" in layer '{}'", cause->layers[0]);
      throw Refusal{
          formatted("{} {}{} {}", name[0] == 'a' || name[0] == 'i' ? "an" : "a", name, layer, fault),
          std::ranges::find(order_, cause) - order_.begin()};
    };
    for (const auto& [name, value] : graph_.outputs) {
      const Fact& fact = facts[value];
      if (!is_same(fact.relation) && fact.relation != Relation::SameOrNan) refuse_at(value);
      if (std::ranges::any_of(fact.factors, [](const Factor& factor) { return factor.outer != 1; }))
        throw Refusal{formatted("output '{}' interleaves the rows", name)};
    }
    // Or a request that fails alone might pass thanks to the others.
    for (const Value& check : graph_.checks) {
      if (!is_same(facts[check].relation)) refuse_at(check);
    }
    if (const Value decision = find_hidden_nan(order_, facts)) refuse_at(decision);
  }

  const Graph& graph_;
  const std::vector<Value> order_;
  Size rows_;
  std::optional<Size> packed_;
  Value offsets_;
};

}  // namespace

Joining plan_joining(const Graph& graph, bool assumes_independence) {
  try {
    return Planner(graph).plan(assumes_independence);
  } catch (const Refusal& refusal) {
    return {refusal.reason};
  }
}

}  // namespace ingot::analysis
