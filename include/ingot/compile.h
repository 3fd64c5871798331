#pragma once

#include <string>

#include "ingot/graph.h"
#include "ingot/model.h"

namespace ingot {

// An empty member takes its default.
struct CompileOptions {
  std::string
      target;  // "cpu" or "sm_90"; by default that of the device, or of this machine's GPU, else "cpu"
  std::string precision;  // "fp16", "bf16" or "fp32"; by default the graph's own types
  std::string device;     // "cuda:N", "cpu" or "emulator"; by default the first that fits the target
};

// Where no device fits the target, the model can still be saved. It shares the memory of the graph's weights,
// which must not change afterwards.
Model compile(const Graph& graph, const CompileOptions& options = {});

}  // namespace ingot
