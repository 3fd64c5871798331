// A step follows the writers of what it reads, and every user of a buffer whose memory it takes over. Steps
// that write parts of one buffer need no order, since no element is written twice. One that writes state also
// follows the readers of the old value.
#include <algorithm>

#include "codegen/schedule/schedule.h"

namespace ingot::codegen {
namespace {

bool share_memory(const plan::Buffer& a, const plan::Buffer& b) {
  return a.storage == b.storage &&
         std::max(a.offset, b.offset) < std::min(a.offset + a.bytes, b.offset + b.bytes);
}

// By earlier step: whether it conflicts with this one.
std::vector<bool> hazards_of(const Program& program, const Uses& uses,
                             const std::vector<plan::Buffer>& places, size_t step) {
  std::vector<bool> hazards(step);
  const auto add = [&](const std::vector<size_t>& others) {
    for (const size_t other : others) {
      if (other < step && !program.steps[other].prepares()) hazards[other] = true;
    }
  };
  for (const int buffer : program.steps[step].buffers(false)) add(uses.writers[buffer]);
  for (const int buffer : program.steps[step].buffers(true)) {
    if (program.buffers[buffer].is_state) add(uses.readers[buffer]);
    for (int other = 0; other < std::ssize(places); ++other) {
      if (other != buffer && share_memory(places[buffer], places[other]))
        add(uses.readers[other]), add(uses.writers[other]);
    }
  }
  return hazards;
}

}  // namespace

std::vector<std::vector<size_t>> find_dependencies(const Program& program,
                                                   const std::vector<plan::Buffer>& places) {
  const Uses uses(program);
  std::vector<std::vector<size_t>> after(program.steps.size());
  for (size_t step = 0; step < after.size(); ++step) {
    if (program.steps[step].prepares()) continue;
    const std::vector<bool> hazards = hazards_of(program, uses, places, step);
    // From the latest back, so that an edge which others imply is left out.
    std::vector<bool> is_before(step);
    for (size_t other = step; other-- > 0;) {
      if (hazards[other] && !is_before[other]) after[step].push_back(other);
      if (!hazards[other] && !is_before[other]) continue;
      for (const size_t earlier : after[other]) is_before[earlier] = true;
    }
  }
  return after;
}

}  // namespace ingot::codegen
