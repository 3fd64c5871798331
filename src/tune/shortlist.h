// Which candidates are worth compiling and timing. Compiling them is most of a compile's time.
#pragma once

#include "codegen/steps/step.h"

namespace ingot::tune {

// The one with this name, or else the cost model's first.
const codegen::Candidate& named(const codegen::Variant& variant, const std::string& name);

class Shortlists {
 public:
  // A problem's list has up to `most` candidates, more the larger its share of the run is.
  Shortlists(const codegen::Program& program, size_t most);

  // The untimed choice first.
  std::vector<const codegen::Candidate*> of(const codegen::Variant& variant) const;
  // The table's choice or else the cost model's, unless a neighbouring range's does nearly as well.
  const codegen::Candidate& untimed_choice(const codegen::Variant& variant) const { return *of(variant)[0]; }
  // By the cost models.
  double seconds_of_run(const SymbolValues& sizes) { return run_at(sizes).seconds; }

 private:
  struct Run {
    std::map<std::string, double> by_key;
    double seconds = 0;
  };

  const Run& run_at(const SymbolValues& sizes);
  void add(const std::vector<const codegen::Variant*>& ranges, size_t most);

  const codegen::Program& program_;
  std::map<SymbolValues, Run> runs_;
  std::map<std::string, double> uses_;                     // by key
  std::map<std::string, std::vector<std::string>> names_;  // by key
};

}  // namespace ingot::tune
