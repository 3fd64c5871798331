// What a context keeps from one run to the next, as all entry points of a model see it.
#pragma once

#include <mutex>
#include <span>

#include "plan/plan.h"

namespace ingot::runtime {

struct StateTensor {
  const plan::State* declared;
  int64_t offset = 0;  // in the State block
};

// Each once, by rising offset.
std::vector<StateTensor> states_of(std::span<const plan::Plan> plans);

// The dimensions that the shapes of state depend on. The first run after a reset settles each, and later runs
// take it from here if their inputs do not give it. Any thread may call it.
class StateSizes {
 public:
  SymbolValues look_up(const std::vector<Symbol>& wanted, const std::string& entry) const;
  void settle(const std::vector<Symbol>& of_state, const SymbolValues& symbols);
  SymbolValues release();  // for a reset

 private:
  mutable std::mutex mutex_;
  SymbolValues settled_;
};

// Its shape, unless it depends on a dimension that no run has settled, and so is still untouched.
std::optional<std::vector<int64_t>> used_shape(const plan::State& state, const SymbolValues& settled);

}  // namespace ingot::runtime
