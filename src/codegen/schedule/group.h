// Decides which steps gain from sharing a launch, and with which candidates.
#pragma once

#include <map>
#include <tuple>

#include "codegen/steps/step.h"

namespace ingot::codegen {

// What some parts ask of the GPU. Times are in seconds.
struct Demand {
  const Machine* machine = nullptr;
  double longest = 0;  // of any part in a launch of its own
  // Spread over all multiprocessors. Blocks that share one hide each other's waiting, but not their work.
  double waiting = 0, working = 0;
  int64_t parts = 0, blocks = 0, most_blocks = 0;
  int threads = 0, registers = 0, shared_bytes = 0;

  Demand operator+(const Demand& other) const;
  int resident() const;  // blocks on one multiprocessor
  double load() const;
  double seconds() const;
};

// One way to choose a candidate for every part: threads, blocks for each multiprocessor, and how far to
// prefer few large tiles to many quick ones.
using GroupConfig = std::tuple<int, int, int>;

// One variant of a step, as a group sees it.
struct Part {
  struct Choice {
    const Candidate* candidate;
    Demand demand;
  };
  Part(const Machine& machine, const Step& step, const Variant& variant);

  const Machine* machine;
  const Step* step;
  const Variant* variant;
  double alone = 0;  // seconds, with its best candidate
  int64_t parameter_bytes = 0;
  std::map<GroupConfig, Choice> choices;
};

// Parts of one family, under one condition.
class Group {
 public:
  // The first part, and those of the others that gain from joining it, by the estimates.
  explicit Group(const std::vector<const Part*>& offered);

  bool has(const Part* part) const;
  // For a single part, its own step with that variant alone.
  Step step() const;

 private:
  explicit Group(const Part* part);
  void add_if_faster(const Group& other);

  std::vector<const Part*> parts_;
  std::map<GroupConfig, Demand> demands_;  // for the configs that all parts have
  double seconds_, apart_;
  int64_t parameter_bytes_;
};

}  // namespace ingot::codegen
