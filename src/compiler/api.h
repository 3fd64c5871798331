#pragma once

#include "compiler/compile.h"
#include "runtime/engine.h"

namespace ingot::compiler {

// What users ask for, which may leave target and device open.
struct Request {
  Options options;  // `timer` is chosen here
  std::string device;
  // For the first plan. Under the key "parameters" is a number: so many of the last inputs take no room in
  // the arena.
  std::map<std::string, std::string> metadata;
  bool poison = false;
  // Runs a model that has the same inputs and one vector as its output on each batch, and gives the greatest
  // value of each element.
  std::function<std::vector<float>(std::shared_ptr<runtime::Engine>)> calibrate;
  Weights weights;  // by name: values in place of those that the graphs have, if any
};

// The target that a request comes to. It refuses what is not supported, before any work is done.
std::string resolve_target(const std::string& target, const std::string& precision,
                           const std::string& device);
// With the key "generation" in its metadata, the model also gets the entries that generating needs.
std::shared_ptr<runtime::Engine> make_engine(std::vector<Entry> entries, Request request);

}  // namespace ingot::compiler
