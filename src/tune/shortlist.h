// Which candidates are worth compiling and timing. Compiling them is most of a compile's time.
#pragma once

#include "codegen/program.h"

namespace ingot::tune {

// The one with this name, or else the cost model's first.
const codegen::Candidate& named(const codegen::Variant& variant, const std::string& name);
// The table's choice, or else the cost model's.
const codegen::Candidate& untimed_choice(const codegen::Variant& variant);

// A sample may break the model's guards, and a size may then divide by zero. Nothing holds there.
bool holds_at(const Condition& condition, const SymbolValues& sample);

// Estimated seconds of a run at some sizes.
struct RunEstimate {
  RunEstimate(const codegen::Program& program, const SymbolValues& sizes);

  std::map<std::string, double> by_problem;
  double seconds = 0;
};

// The untimed choice first, and more of the others the larger the problem's share of `run` is.
std::vector<const codegen::Candidate*> shortlist(const codegen::Variant& variant, const RunEstimate& run,
                                                 size_t most);

}  // namespace ingot::tune
