#include "runtime/state.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/format.h"
#include "runtime/signature.h"

namespace ingot::runtime {

std::vector<StateTensor> states_of(std::span<const plan::Plan> plans) {
  std::vector<StateTensor> states;
  std::set<std::string_view> names;
  for (const plan::Plan& plan : plans) {
    for (const plan::State& state : plan.states) {
      if (names.insert(state.name).second)
        states.push_back({&state, state.buffer < 0 ? 0 : plan.buffers[state.buffer].offset});
    }
  }
  std::ranges::stable_sort(states, {}, &StateTensor::offset);
  return states;
}

SymbolValues StateSizes::look_up(const std::vector<Symbol>& wanted, const std::string& entry) const {
  SymbolValues found;
  if (wanted.empty()) return found;
  const std::lock_guard lock(mutex_);
  for (const Symbol& symbol : wanted) {
    const auto settled = settled_.find(symbol.name);
    if (settled == settled_.end()) {
      fail(ErrorKind::Input,
           "'{}' reads state that has no size yet; first call an entry whose inputs give {}", entry,
           symbol.name);
    }
    found.insert(*settled);
  }
  return found;
}

void StateSizes::settle(const std::vector<Symbol>& of_state, const SymbolValues& symbols) {
  const std::lock_guard lock(mutex_);
  for (const Symbol& symbol : of_state) {
    const auto settled = settled_.find(symbol.name);
    if (settled != settled_.end() && settled->second != symbols.at(symbol.name)) {
      fail(ErrorKind::Input, "{} is {}, but the model's state was written with {}; call reset() first",
           symbol.name, symbols.at(symbol.name), settled->second);
    }
  }
  for (const Symbol& symbol : of_state) settled_.emplace(symbol.name, symbols.at(symbol.name));
}

SymbolValues StateSizes::release() {
  const std::lock_guard lock(mutex_);
  return std::exchange(settled_, {});
}

std::optional<std::vector<int64_t>> used_shape(const plan::State& state, const SymbolValues& settled) {
  for (const Size& size : state.shape) {
    if (!std::ranges::all_of(size.symbols(), [&](const Symbol& each) { return settled.contains(each.name); }))
      return std::nullopt;
  }
  return evaluate(state.shape, settled);
}

}  // namespace ingot::runtime
