// Pointwise work, a gather, padding or a concatenation is inlined if only light kernels read it, through any
// views, and computing it there costs less than a launch and a pass over memory.
#include "codegen/lower/inlining.h"

#include <algorithm>
#include <set>

#include "base/types.h"
#include "codegen/steps/problem.h"

namespace ingot::codegen {
namespace {

// How a tensor's elements are read.
struct Reading {
  std::set<const ir::Node*> kernels;
  double repeats = 0;     // of each element, on average
  int depth = 0;          // the inlined nodes on the way to a kernel
  bool is_whole = false;  // each element is read, so each fault is found
  bool is_stored = false;

  void add(const Reading& other) {
    kernels.insert(other.kernels.begin(), other.kernels.end());
    repeats += other.repeats;
    depth = std::max(depth, other.depth);
    is_whole = is_whole || other.is_whole;
    is_stored = is_stored || other.is_stored;
  }
};

double most_elements(const ir::Node& node) {
  double elements = 1;
  for (const Size& size : node.shape) elements *= static_cast<double>(size.max());
  return elements;
}

// Of the tensor under its broadcast.
double distinct_bytes(const ir::Value& x) {
  const bool repeats = x->is<ir::op::Broadcast>() || (x->is_view() && x->inputs[0]->is<ir::op::Broadcast>());
  return repeats ? distinct_bytes(x->inputs[0]) : most_elements(*x) * static_cast<double>(size_of(x->dtype));
}

// Whether no kernel could write this part of a concatenation in place.
bool needs_copy(ir::Value part) {
  while (part->is<ir::op::Reshape>() || part->is<ir::op::Permute>()) part = part->inputs[0];
  return part->is_view() || part->is_leaf() || part->is_constant;
}

// Whether its kernel loads each element about once, and through the Writer alone.
bool takes_inlined(const ir::Node& reader, const ir::Value& operand) {
  namespace op = ir::op;
  if (const auto* norm = reader.as<op::Normalize>())
    return norm->axes.empty() || norm->axes[0] + std::ssize(norm->axes) == reader.rank();
  if (reader.is<op::Concat>()) return needs_copy(operand);
  return reader.is<op::Pointwise>() || reader.is<op::Reduce>() || reader.is<op::Pad>() ||
         reader.is<op::Gather>() || reader.is<op::Scan>() || reader.is<op::Pool>() || reader.is<op::Check>();
}

bool can_be_inlined(const ir::Node& node) {
  namespace op = ir::op;
  if (node.is_constant || node.inputs.empty() || most_elements(node) == 0) return false;
  if (node.is<op::Concat>())
    return node.inputs.size() <= kMostInlinedParts && std::ranges::any_of(node.inputs, needs_copy);
  return node.is<op::Pointwise>() || node.is<op::Gather>() || node.is<op::Pad>();
}

bool gains_by_inlining(const ir::Node& node, const Reading& reading) {
  constexpr int kDeepest = 4;
  constexpr size_t kMostKernels = 2, kMostOperands = 16;
  // In instructions: for an address that must be worked out; what hides behind the load of an element; and
  // what a GPU does in the time of a launch.
  constexpr int kAddress = 12, kHidden = 8;
  constexpr double kLaunch = 16e6;
  const bool may_fault = node.is<ir::op::Gather>() || !node.overflow.empty();
  const std::vector<ir::Value> operands = node.operands();
  if (reading.is_stored || reading.depth >= kDeepest || reading.kernels.size() > kMostKernels ||
      operands.size() > kMostOperands || (may_fault && !reading.is_whole))
    return false;
  const double cost = instructions_in(node.expr()) + static_cast<double>(operands.size()) +
                      (node.is<ir::op::Pointwise>() ? 0 : kAddress);
  if (most_elements(node) * reading.repeats * cost <= kLaunch) return true;
  // A second kernel reads the operands again. That must move less than a store and two loads of the result.
  double read = 0;
  for (const ir::Value& operand : operands) read += distinct_bytes(operand);
  const double stored = most_elements(node) * static_cast<double>(size_of(node.dtype));
  return (reading.kernels.size() == 1 || read < 2.5 * stored) &&
         (cost <= kHidden || (reading.repeats - 1) * cost <= 3 * kHidden);
}

// How a node, whose result is read as `own` says, reads an operand.
Reading reading_of(const ir::Value& operand, const ir::Node& node, Reading own, bool is_inlined) {
  if (!node.is_view() && !is_inlined)
    own = {.kernels = {&node}, .repeats = 1, .is_whole = true, .is_stored = !takes_inlined(node, operand)};
  own.depth += is_inlined ? 1 : 0;
  const bool is_picked = node.is<ir::op::Gather>() && operand == node.inputs[0];
  const auto* pool = operand == node.inputs.at(0) ? node.as<ir::op::Pool>() : nullptr;
  if (pool != nullptr) own.repeats *= static_cast<double>(pool->size[0] * pool->size[1]);
  if (node.is_view() || is_picked || pool != nullptr)
    own.repeats *= most_elements(node) / std::max(most_elements(*operand), 1.0);
  if (node.is<ir::op::Slice>() || is_picked || pool != nullptr) own.is_whole = false;
  return own;
}

}  // namespace

std::unordered_set<ir::Value> nodes_to_inline(const ir::Graph& graph) {
  std::unordered_set<ir::Value> inlined;
  if (!graph.counted.empty()) return inlined;  // a reader may not skip the same rows
  std::unordered_map<ir::Value, Reading> readings;
  constexpr size_t kMostAddedOperands = 64;  // bounds a kernel's registers and parameters
  std::unordered_map<const ir::Node*, size_t> added_operands;
  for (const ir::Value& root : ir::roots_of(graph)) readings[root].is_stored = true;
  const std::vector<ir::Value> order = ir::topological_order(graph);
  for (auto node = order.rbegin(); node != order.rend(); ++node) {
    const Reading own = std::move(readings.at(*node));
    const auto has_room = [&](const ir::Node* kernel) { return added_operands[kernel] < kMostAddedOperands; };
    const bool is_inlined = can_be_inlined(**node) && gains_by_inlining(**node, own) &&
                            std::ranges::all_of(own.kernels, has_room);
    if (is_inlined) {
      inlined.insert(*node);
      for (const ir::Node* kernel : own.kernels) added_operands[kernel] += (*node)->operands().size();
    }
    for (const ir::Value& operand : (*node)->operands())
      readings[operand].add(reading_of(operand, **node, own, is_inlined));
  }
  return inlined;
}

}  // namespace ingot::codegen
