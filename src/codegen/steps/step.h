// A model as steps over buffers. A step makes one tensor, with at most one launch at any sizes.
#pragma once

#include "codegen/steps/problem.h"
#include "ir/graph.h"

namespace ingot::codegen {

struct Step {
  Variants variants;  // their conditions exclude each other
  View result;        // a weight's step belongs to the prepare plan
  std::vector<std::string> layers;
  std::string summary;
  ir::Value node;  // that it computes; null for a copy, a first half or a group

  bool prepares() const { return result.is_weight; }
  std::set<int> buffers(bool written) const;  // of any variant
  // Its problem, if it has just one and that is of this kind.
  template <class Kind>
  const Kind* as() const {
    return variants.size() == 1 ? variants[0].as<Kind>() : nullptr;
  }
};

struct Buffer {
  DType dtype = DType::F32;
  int64_t bytes = 0;                             // at the largest sizes
  Size used_bytes;                               // at a call's sizes, without padding
  bool is_weight = false, is_parameter = false;  // as in View
  bool is_state = false;
};

struct State {
  std::string name;
  View place;
  std::optional<View> next;  // until commit_states has added the step that copies it
  int first = -1;            // the buffer of the weight that a reset copies
};

// No element of a buffer is written twice in a run, though several steps may each write a part of one. Only
// an Overwrite replaces elements, and it reads the buffer too, which orders it.
struct Program {
  Machine machine;
  std::vector<Symbol> symbols;
  SymbolValues example;  // as in the graph
  std::vector<Buffer> buffers;
  std::vector<int> inputs, outputs, weights;  // their buffers, in the graph's order; -1 for an unused weight
  std::vector<State> states;
  std::vector<Step> steps;
  std::vector<std::string> faults;

  View allocate(DType dtype, const Layout& layout, bool is_weight = false);
  // Puts each of these before the step that has its index now.
  void insert(std::multimap<size_t, Step> added);
};

// By buffer, the steps that read it and those that write it, in order.
struct Uses {
  explicit Uses(const Program& program);

  std::vector<std::vector<size_t>> readers, writers;
  std::vector<bool> is_output;  // or state, now or next: something after the run reads it
};

// Puts the first layer's name before the errors of `work`.
void in_layers(const std::vector<std::string>& layers, const std::function<void()>& work);
// Drops the variants that can never run, and the steps that have none left.
void drop_unreachable(Program& program);
// Throws an internal error that names the first step to break a rule.
void verify(const Program& program);
std::string to_string(const Program& program);

}  // namespace ingot::codegen
