// A graph as kernels that are not yet chosen, over buffers that are not yet placed.
#pragma once

#include <functional>

#include "codegen/layout.h"
#include "ir/graph.h"
#include "plan/plan.h"

namespace ingot::codegen {

// The GPU that kernels are shaped for. They are right on any other of its architecture.
constexpr int kMultiprocessors = 132;
constexpr int kSharedBytes = 227 * 1024;
constexpr double kClockHertz = 1.7e9;

struct Rendered {
  plan::Kernel kernel;  // without its binary
  plan::Launch launch;  // grid, arguments, reads and writes
};

struct Candidate {
  std::string name;     // "128x192 ping-pong"; caches store it
  double estimate = 0;  // seconds, by the cost model
  std::function<Rendered()> render;
};

// How to do a step over one range of sizes.
struct Variant {
  Condition when;
  SymbolValues sample;                // sizes in that range to judge candidates at
  std::string problem;                // all that decides which candidate is fastest
  std::vector<Candidate> candidates;  // the best estimate first
};

struct Step {
  std::vector<Variant> variants;  // their conditions exclude each other
  View result;                    // a weight's step belongs to the prepare plan
  std::vector<std::string> layers;
  std::string summary;
};

struct BufferInfo {
  DType dtype = DType::F32;
  int64_t bytes = 0;
  bool is_weight = false;
};

struct Program {
  std::vector<BufferInfo> buffers;
  std::vector<int> inputs, outputs, weights;  // their buffers, in the graph's order; -1 for an unused weight
  std::vector<Step> steps;
  std::vector<std::string> faults;
};

Program lower(const ir::Graph& graph);
Rendered render_strided_copy();
// Fills Plan::buffers and the sizes of the blocks, from the plan's ports, weights and launches.
void plan_memory(const std::vector<BufferInfo>& buffers, plan::Plan& plan);

}  // namespace ingot::codegen
