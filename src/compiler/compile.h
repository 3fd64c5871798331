#pragma once

#include <functional>
#include <string>

#include "gpu/device.h"
#include "ir/graph.h"
#include "plan/file.h"

namespace ingot::compiler {

// Called on the compiling thread. An exception from it stops the compile.
using Progress = std::function<void(const std::string& stage, int done, int total)>;

// Gets the text of the graph or the steps after each pass. A stage is named as "simplify.graph" or
// "lower.steps".
using Dump = std::function<void(const std::string& stage, const std::string& text)>;

struct Options {
  std::string target;            // "cpu", or a row of target/target.cpp
  std::string precision;         // as for ingot::CompileOptions
  gpu::Device* timer = nullptr;  // a GPU of the target to time candidates on; else the cost model decides
  std::optional<int> multiprocessors;  // of the GPU that will run it, if that is known
  bool optimize = true;                // tests compare against the graph as imported, on `cpu`
  // For tests: picks a candidate by index, in the tuner's place. They come best estimate first.
  std::function<int(const std::vector<std::string>& names)> choose;
  Progress progress;
  std::optional<int>
      shortlist;  // the most candidates that are timed for a problem; if set, on the emulator too
  std::vector<std::string> keep_fp32;  // layers that `precision` leaves alone, with all inside them
  bool remove_padding = false;
  std::string weight_precision;
  std::vector<std::string> keep_16bit;
  bool drop_wide_weights = false;
  std::function<std::vector<float>(const ir::Graph&)> measure;  // as in passes::Quantization
  Dump dump;
  bool is_stored = false;  // the graph comes from a plan, so its dimensions stay as they are
  size_t parameters = 0;   // so many of the last inputs will be plan::Storage::Caller
};

struct Entry {
  std::string name;
  ir::Graph graph;
  std::map<std::string, std::string> metadata;  // for its plan
  bool keeps_types = false;                     // whatever the precision
};

// The plans of one model, with the values of its weights.
plan::File compile(std::vector<Entry> entries, const Options& options);

// "NVRTC 13.0 (/path/libnvrtc.so.13)". Throws an Error with the remedy if there is none.
std::string kernel_compiler_version(const std::string& target);

}  // namespace ingot::compiler
