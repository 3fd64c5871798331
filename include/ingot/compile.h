#pragma once

#include <string>
#include <vector>

#include "ingot/graph.h"
#include "ingot/model.h"

namespace ingot {

// An empty member takes its default.
struct CompileOptions {
  std::string target;  // "cpu", "sm_80", "sm_90", "gfx90a" or "gfx942"; by default the best here
  std::string
      precision;  // "fp16", "bf16", "fp32", "tf32x3", "tf32", "fp8" or "int8"; by default the graph's own
  std::string device;  // "cuda:N", "hip:N", "cpu" or "emulator"; by default the first that fits the target
  std::vector<std::string> keep_fp32;  // layers that "fp16" and "bf16" leave alone, with all inside them
  bool remove_padding = false;   // runs an encoder on the tokens that its mask marks; the others give zeros
  std::string weight_precision;  // "int8", "fp8" or "int4", for linear layers; activations keep their type
  std::vector<std::string> keep_16bit;               // layers that 8 and 4 bits leave alone
  std::vector<std::vector<TensorView>> calibration;  // for "fp8" and "int8": the inputs of a few runs
  bool drop_wide_weights =
      false;  // keeps only the narrow form of those that are rounded, which cannot then be set
};

// Where no device fits the target, the model can still be saved. It shares the memory of the graph's weights,
// which must not change afterwards.
Model compile(const Graph& graph, const CompileOptions& options = {});

}  // namespace ingot
