// Copies each next value that was not written in place into its state, once nothing needs the old one. Until
// this pass no step writes what an earlier one reads, so the others are free to move reads.
//
// A large value is copied as soon as it can be, which frees its room in the arena. Small ones share a launch
// at the end.
#include <algorithm>

#include "codegen/families/families.h"
#include "codegen/schedule/group.h"
#include "codegen/schedule/schedule.h"

namespace ingot::codegen {
namespace {

Step commit_of(const Program& program, const State& state) {
  Step step{lower_copy(*state.next, state.place),
            state.place,
            {state.name},
            formatted("copy, {}", state.place.layout.shape())};
  Variant& copy = step.variants[0];
  copy = copy.problem->split({})[0];
  copy.when = has_elements(state.place);
  for (const Symbol& symbol : program.symbols) copy.sample[symbol.name] = symbol.max;
  return step;
}

void add_grouped(Program& program, const std::vector<Step>& copies) {
  const std::vector<Part> parts =
      transformed(copies, [&](const Step& step) { return Part(program.machine, step, step.variants[0]); });
  for (auto left = transformed(parts, [](const Part& part) { return &part; }); !left.empty();) {
    const Group group(left);
    program.steps.push_back(group.step());
    std::erase_if(left, [&](const Part* part) { return group.has(part); });
  }
}

}  // namespace

void commit_states(Program& program) {
  constexpr int64_t kSmallBytes = 256 << 10;
  const Uses uses(program);
  std::multimap<size_t, Step> early;
  std::vector<Step> last;
  for (State& state : program.states) {
    if (!state.next) continue;
    Step step = commit_of(program, state);
    size_t ready = 0;
    for (const auto* steps : {&uses.readers[state.place.buffer], &uses.writers[state.next->buffer]})
      ready = std::max(ready, steps->empty() ? 0 : steps->back() + 1);
    const Variant& copy = step.variants[0];
    if (program.buffers[state.place.buffer].bytes <= kSmallBytes && copy.when.always() &&
        copy.problem->family.grouping == Grouping::Light) {
      last.push_back(std::move(step));
    } else {
      early.emplace(ready, std::move(step));
    }
    state.next.reset();
  }
  program.insert(std::move(early));
  add_grouped(program, last);
}

}  // namespace ingot::codegen
