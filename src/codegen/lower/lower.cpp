// Gives every value a view and every computing node a step.
//
// First, backwards, each output, concatenation and permutation asks for a place, and hands the request on
// through the views that can be undone. Then, forwards, kernels write where they were asked to and read
// through whatever views they are given. A copy is made only where that fails. If a kernel had to copy an
// operand, all is lowered again, with that operand asking for the layout of the copy.
#include "codegen/lower/lower.h"

#include <algorithm>
#include <unordered_map>

#include "codegen/families/map/map.h"
#include "codegen/lower/counted.h"
#include "codegen/lower/inlining.h"
#include "codegen/render/tma.h"
#include "ir/build.h"
#include "ir/rules.h"

namespace ingot::codegen {

using ir::Value;
namespace op = ir::op;

namespace {

// Any other operator needs a lower_op, or this file does not compile.
template <class Op>
constexpr bool kHasNoFamily =
    std::is_constructible_v<std::variant<op::Input, op::Weight, op::Iota, op::Pointwise, op::Reshape,
                                         op::Permute, op::Slice, op::Broadcast, op::Concat>,
                            std::in_place_type_t<Op>>;

// "matmul", "add", "gelu"
Names work_of(const ir::Node& node) {
  Names parts;
  if (const auto* reduce = node.as<op::Reduce>()) {
    parts.push_back(to_string(reduce->kind));
  } else if (const auto* custom = node.as<op::Custom>()) {
    parts.push_back(custom->name);
  } else if (!node.is<op::Pointwise>()) {
    parts.push_back(ir::name_of(node.op));
  }
  for (const ir::Instruction& instruction : node.expr().instructions) {
    if (!instruction.arguments.empty()) parts.push_back(to_string(instruction.fn));
  }
  return parts;
}

// `inlined` are the nodes that its kernel computes too.
std::string describe(const ir::Node& node, const std::vector<Value>& inlined = {}) {
  Names parts;
  const auto add = [&](const Names& more) { parts.insert(parts.end(), more.begin(), more.end()); };
  for (const Value& each : inlined) add(work_of(*each));
  add(work_of(node));
  const bool has_two = node.is<op::MatMul>() || node.is<op::Convolution>() || node.is<op::Attention>();
  const Shape& first = node.is<op::Pointwise>() || node.inputs.empty() ? node.shape : node.inputs[0]->shape;
  return formatted("{}, {}{}",
                   !parts.empty()        ? join(parts, " + ")
                   : node.inputs.empty() ? "fill"
                                         : "copy",
                   first, has_two ? " x " + to_string(node.inputs[1]->shape) : "");
}

// A place needs contiguous rows. For a pointwise node it may be interleaved with a few others: a copy would
// write it no better.
// If nothing else reads its result, it may also transpose.
bool suits_writer(const ir::Node& node, const Layout& layout, bool has_one_use) {
  const Axis modes = regroup(layout, {axis_range(0, layout.rank())}).axes[0];
  if (modes.empty() || modes.back().stride == 1) return true;
  if (node.is<op::Pointwise>() && has_one_use &&
      std::ranges::any_of(modes, [](const Mode& mode) { return mode.stride == 1; }))
    return true;
  const auto is_outer = [&](const Mode& mode) { return mode.stride.min() >= modes.back().stride.max(); };
  return node.is<op::Pointwise>() && modes.back().stride.max() <= 4 && std::ranges::all_of(modes, is_outer);
}

// The layouts in which operands would have needed no copy.
using Wishes = std::unordered_map<Value, Layout>;

class Lowering {
 public:
  Lowering(const BoundedGraph& bounded, const Machine& machine, bool inlines, const Names& faults,
           Wishes wishes = {})
      : graph_(bounded.graph),
        counted_rows_(bounded.rows),
        order_(ir::topological_order(graph_)),
        in_place_(ir::overwrites_in_place(graph_)),
        to_inline_(inlines ? nodes_to_inline(graph_) : std::unordered_set<Value>{}),
        program_{.machine = machine, .symbols = graph_.symbols, .example = graph_.example, .faults = faults},
        wishes_(std::move(wishes)) {}

  const Wishes& wishes() const { return wishes_; }

  Program run(size_t parameters) {
    for (const Value& input : graph_.inputs) {
      View view = program_.allocate(input->dtype, dense(input->shape, input->as<op::Input>()->order), false);
      view.is_parameter = program_.inputs.size() + parameters >= graph_.inputs.size();
      program_.buffers[view.buffer].is_parameter = view.is_parameter;
      inputs_[input->as<op::Input>()->name] = view;
      program_.inputs.push_back(view.buffer);
    }
    program_.weights.assign(graph_.weights.size(), -1);
    for (size_t i = 0; i < graph_.weights.size(); ++i) weights_[graph_.weights[i].names[0]] = i;
    for (const Value& node : order_) {
      for (const Value& operand : node->operands()) ++uses_[operand];
    }
    for (const ir::State& state : graph_.states) add_state(state);
    std::vector<View> outputs;
    for (const ir::Output& output : graph_.outputs) {
      outputs.push_back(program_.allocate(output.value->dtype, dense(output.value->shape), false));
      program_.outputs.push_back(outputs.back().buffer);
      request(output.value, outputs.back());
    }
    std::for_each(order_.rbegin(), order_.rend(), [&](const Value& node) { hand_on_request(node); });

    for (const Value& node : order_) {
      node_ = node;
      in_layers(node->layers, [&] { views_[node] = lower(node); });
    }
    for (size_t i = 0; i < outputs.size(); ++i) {
      node_ = graph_.outputs[i].value;
      ensure_in(outputs[i], views_.at(node_));
    }
    for (size_t i = 0; i < graph_.states.size(); ++i) end_state(graph_.states[i].next, program_.states[i]);
    return std::move(program_);
  }

 private:
  // Where nothing reads the old value, the next one is written straight into its place.
  void add_state(const ir::State& state) {
    const Value& now = state.now;
    View place = program_.allocate(now->dtype, dense(now->shape));
    program_.buffers[place.buffer].is_state = true;
    const int first = state.first.empty() ? -1 : lower_weight(state.first, *now).buffer;
    program_.states.push_back({state.name(), place, std::nullopt, first});
    if (state.next && !contains(order_, now)) {
      request(state.next, place);
    } else {
      place.is_parameter = !contains(in_place_, state.next);
    }
    inputs_[state.name()] = place;
  }

  void end_state(const Value& next, State& state) {
    if (!next || views_.at(next) == inputs_.at(state.name)) return;
    node_ = next;
    const View& value = views_.at(next);
    if (!inputs_.at(state.name).is_parameter) return ensure_in(state.place, value);
    // Another state may be stored first.
    const bool is_apart = value.buffer != View::kNoBuffer && !program_.buffers[value.buffer].is_state;
    state.next = is_apart ? value : copy(value, dense(next->shape));
  }

  View lower_overwrite(const Value& node) {
    const View& data = views_.at(node->inputs[0]);
    View result = contains(in_place_, node) ? data : program_.allocate(node->dtype, dense(node->shape));
    ensure_in(result, data);
    // Its size is that of the updates.
    emit(lower_kernel(node, result), result.with(dense(node->inputs[1]->shape)),
         formatted("overwrite, {}", node->inputs[1]->shape), node);
    return result;
  }

  void request(const Value& value, const View& place) {
    if (value->is_constant == place.is_weight) places_.try_emplace(value, place);
  }

  View place_of(const Value& node) {
    const auto found = places_.find(node);
    if (found != places_.end() && !to_inline_.contains(node) &&
        suits_writer(*node, found->second.layout, uses_[node] <= 1) &&
        (!node->is<op::Custom>() || found->second.layout == dense(node->shape)) &&
        (!node->is<op::Attention>() || attention_can_write(found->second))) {
      return found->second;
    }
    return places_[node] = program_.allocate(node->dtype, dense(node->shape), node->is_constant);
  }

  // A concatenation of slices, as a roll, takes one copy, and so can go to any place.
  bool is_copied_whole(const Value& node) const {
    return graph_.counted.empty() && node->inputs.size() <= kMostInlinedParts && !node->is_constant &&
           std::ranges::all_of(node->inputs, [](const Value& part) { return part->is<op::Slice>(); });
  }

  // Where each part of a concatenation belongs.
  std::vector<View> parts_of(const Value& node) {
    const int axis = node->as<op::Concat>()->axis;
    View whole = place_of(node);
    if (whole.layout.axes[axis].size() > 1)
      whole = places_[node] = program_.allocate(node->dtype, dense(node->shape), node->is_constant);
    std::vector<View> parts;
    Size start = 0;
    for (const Value& input : node->inputs) {
      parts.push_back(whole.with(slice(whole.layout, axis, start, input->shape[axis]).value()));
      start = start + input->shape[axis];
    }
    return parts;
  }

  void hand_on_request(const Value& node) {
    if (to_inline_.contains(node)) return;
    if (wishes_.contains(node) && !places_.contains(node))
      request(node, program_.allocate(node->dtype, wishes_.at(node), false));
    if (node->is<op::Concat>()) {
      if (is_copied_whole(node)) return;
      const std::vector<View> parts = parts_of(node);
      for (size_t i = 0; i < parts.size(); ++i) request(node->inputs[i], parts[i]);
    } else if (const auto* order = node->as<op::Permute>()) {
      // A permutation that keeps rows whole costs its producer nothing, and may spare its users a copy.
      const bool is_free = order->order.back() + 1 == node->rank() && uses_[node->inputs[0]] == 1;
      if (!places_.contains(node) && !is_free) return;
      const View place = places_.contains(node) ? places_.at(node) : place_of(node);
      request(node->inputs[0], place.with(permute(place.layout, ir::inverse(order->order))));
    } else if (node->is<op::Reshape>() && places_.contains(node)) {
      const View place = places_.at(node);
      if (const auto layout = reshape(place.layout, node->inputs[0]->shape))
        request(node->inputs[0], place.with(*layout));
    }
  }

  std::optional<Live> live_of(const Value& node) const {
    const auto found = counted_rows_.find(node);
    if (found == counted_rows_.end()) return std::nullopt;
    const ir::Counted& counted = graph_.counted[found->second];
    return Live{views_.at(counted.count), counted.bound};
  }

  void emit(Variants variants, const View& result, std::string summary, const Value& node = nullptr) {
    for (Variant& variant : variants) variant.when = variant.when & has_elements(result);
    Names layers = node_->layers;
    for (const Value& each : inlined_in(node_)) ir::add_layers(layers, each->layers);
    program_.steps.push_back({std::move(variants), result, std::move(layers), std::move(summary), node});
  }

  // Each once, and after those that it reads.
  std::vector<Value> inlined_in(const Value& node, std::vector<Value> found = {}) const {
    for (const Value& operand : node->operands()) {
      if (!views_.at(operand).inlined || contains(found, operand)) continue;
      found = inlined_in(operand, std::move(found));
      if (!operand->is_view()) found.push_back(operand);
    }
    return found;
  }

  void ensure_in(const View& place, const View& value) {
    if (place == value || product(place.layout.shape()) == 0) return;
    emit(lower_copy(value, place), place, formatted("copy, {}", place.layout.shape()));
  }

  // Some of its columns were copied, perhaps only because its rows are not aligned.
  void wish_for_padded_rows(const Value& whole) {
    const int alignment = row_alignment(whole->dtype);
    if (!whole->is_view() && !whole->is_leaf() && !divisible(whole->shape.back(), alignment) &&
        whole->shape.back().min() > 8 * alignment)
      wishes_.try_emplace(whole, pitched(whole->shape, alignment));
  }

  // Other readers of a tensor would suffer from a permutation, but hardly from padded rows.
  void wish(const Value& operand, const Layout& copied) {
    const std::optional<Layout> layout = reshape(copied, operand->shape);
    bool is_permuted = false;
    for (Value x = operand; layout && !x->is_constant; x = x->inputs[0]) {
      if (is_permuted && uses_[x] > 1) return;
      is_permuted = is_permuted || x->is<op::Permute>();
      if (x->is<op::Permute>() || x->is<op::Reshape>()) continue;
      if (!x->is_view() && !x->is_leaf()) wishes_.try_emplace(operand, *layout);
      if (x->is<op::Slice>()) wish_for_padded_rows(x->inputs[0]);
      return;
    }
  }

  View copy(const View& view, const Layout& layout) {
    for (const Value& operand : node_->inputs) {
      if (views_.at(operand).flattened() == view.flattened()) wish(operand, layout);
    }
    for (const auto& [source, result] : copies_[view.buffer]) {
      if (source == view && result.layout == layout) return result;
    }
    View result = program_.allocate(view.dtype, layout, view.is_weight && view.layout.is_static());
    ensure_in(result, view);
    copies_[view.buffer].emplace_back(view, result);
    return result;
  }

  View lower_weight(const std::string& name, const ir::Node& like) {
    int& buffer = program_.weights[weights_.at(name)];
    if (buffer < 0) buffer = program_.allocate(like.dtype, dense(like.shape), true).buffer;
    return {buffer, like.dtype, dense(like.shape), true};
  }

  View lower_view(const Value& node) {
    const auto through = [&](const Layout& layout) -> std::optional<Layout> {
      if (const auto* order = node->as<op::Permute>()) return permute(layout, order->order);
      if (const auto* cut = node->as<op::Slice>())
        return slice(layout, cut->axis, cut->start, node->shape[cut->axis], cut->step);
      return node->is<op::Reshape>() ? reshape(layout, node->shape) : broadcast(layout, node->shape);
    };
    const View& input = views_.at(node->inputs[0]);
    if (const auto layout = through(input.layout)) return input.with(*layout);
    const View plain = copy(input, dense(node->inputs[0]->shape));
    return plain.with(through(plain.layout).value());
  }

  // One element, repeated.
  View lower_filling(const Value& node) {
    ir::Node single = *node;
    single.shape.assign(node->rank(), 1);
    const Value element = ir::make_node(std::move(single));
    const View result = program_.allocate(node->dtype, dense(element->shape), element->is_constant);
    emit(lower_kernel(element, result), result, describe(*element));
    return result.with(broadcast(result.layout, node->shape));
  }

  std::vector<View> views_of(const std::vector<Value>& values) const {
    std::vector<View> views;
    views.reserve(values.size());
    for (const Value& value : values) views.push_back(views_.at(value));
    return views;
  }

  int add_fault(const ir::Node& node, const std::string& message) {
    Names& faults = program_.faults;
    const std::string text = ir::in_layer(node, message);
    const auto place = std::ranges::find(faults, text) - faults.begin();
    if (place == std::ssize(faults)) faults.push_back(text);
    return static_cast<int>(place) + 1;
  }

  // A table that is read many times over and across its rows, as a rotary embedding's, is transposed once.
  View table_in_order(const View& view, const View& result) {
    constexpr int64_t kFewestRepeats = 8, kWorthALaunch = 1 << 20;
    const int64_t elements = product(view.layout.shape()).max();
    if (elements < kWorthALaunch || elements / kFewestRepeats < view.layout.distinct_elements().max() ||
        !graph_.counted.empty() || !is_transposed(view) ||
        !is_vector(result.layout, result.layout.rank() - 1, 2))
      return view;
    const Layout table = distinct_modes(view.layout);
    return copy(view.with(table), dense(table.shape())).with(compacted(view.layout));
  }

  Variants lower_kernel(const Value& node, const View& result) {
    const int overflow = node->overflow.empty() ? 0 : add_fault(*node, node->overflow);
    if (const auto* pointwise = node->as<op::Pointwise>()) {
      std::vector<View> operands = views_of(node->inputs);
      for (View& operand : operands) operand = table_in_order(operand, result);
      return lower_pointwise({pointwise->expr, std::nullopt, operands, result, live_of(node), overflow});
    }
    const NodeContext context{program_.machine,
                              node,
                              views_of(node->inputs),
                              {node->epilogue.expr, ir::infer(*node).dtype, views_of(node->epilogue.operands),
                               result, live_of(node), overflow},
                              [this](const View& view, const Layout& layout) { return copy(view, layout); },
                              [&](const std::string& message) { return add_fault(*node, message); },
                              [&](DType dtype, const Layout& layout) {
                                return program_.allocate(dtype, layout, node->is_constant);
                              },
                              [&](Variants variants, const View& written) {
                                emit(std::move(variants), written, describe(*node, inlined_in(node)));
                              }};
    const auto lower_any = [&]<class Op>(const Op& op) -> Variants {
      if constexpr (kHasNoFamily<Op>) {
        fail(ErrorKind::Internal, "{} has no family of kernels", ir::name_of(node->op));
      } else {
        return lower_op(op, context);
      }
    };
    return std::visit(lower_any, node->op);
  }

  View lower(const Value& node) {
    if (const auto* input = node->as<op::Input>()) return inputs_.at(input->name);
    if (const auto* weight = node->as<op::Weight>()) return lower_weight(weight->name, *node);
    if (node->is<op::Overwrite>()) return lower_overwrite(node);
    if (node->is<op::Iota>()) return {View::kNoBuffer, node->dtype, dense(node->shape), true};
    if (node->is_view()) return lower_view(node);
    if (const auto* joined = node->as<op::Concat>()) {
      if (to_inline_.contains(node))
        return inline_concatenation(views_of(node->inputs), joined->axis, node->shape);
      if (is_copied_whole(node)) {
        View whole = place_of(node);
        ensure_in(whole, inline_concatenation(views_of(node->inputs), joined->axis, node->shape));
        return whole;
      }
      const std::vector<View> parts = parts_of(node);
      for (size_t i = 0; i < parts.size(); ++i) ensure_in(parts[i], views_.at(node->inputs[i]));
      return places_.at(node);
    }
    if (node->is<op::Pointwise>() && node->inputs.empty() && !places_.contains(node))
      return lower_filling(node);
    View result = place_of(node);
    if (product(node->shape).max() == 0) return result;
    Variants variants = lower_kernel(node, result);
    // A transposition is not Inlinable, since a reader's threads would not follow the operand's memory.
    if (const auto* map = variants[0].as<Inlinable>(); map != nullptr && to_inline_.contains(node))
      return map->inlined();
    emit(std::move(variants), result, describe(*node, inlined_in(node)), node);
    return result;
  }

  const ir::Graph& graph_;
  const std::unordered_map<Value, size_t>& counted_rows_;
  std::vector<Value> order_, in_place_;
  std::unordered_set<Value> to_inline_;
  Program program_;
  Wishes wishes_;
  Value node_;  // the one being lowered, whose layers new steps get
  std::map<std::string, View> inputs_;
  std::unordered_map<Value, View> views_, places_;
  std::unordered_map<Value, int> uses_;
  std::unordered_map<std::string_view, size_t> weights_;                // their places in the graph
  std::unordered_map<int, std::vector<std::pair<View, View>>> copies_;  // by the source's buffer
};

}  // namespace

Program lower(const ir::Graph& graph, const Machine& machine, size_t parameters, bool inlines,
              const Names& faults) {
  const BoundedGraph bounded = with_bounds(graph);
  Lowering first(bounded, machine, inlines, faults);
  Program program = first.run(parameters);
  return first.wishes().empty() ? program
                                : Lowering(bounded, machine, inlines, faults, first.wishes()).run(parameters);
}

}  // namespace ingot::codegen
