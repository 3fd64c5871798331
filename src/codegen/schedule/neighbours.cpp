// The hints by which the kernels of a run help each other to find their operands in L2.
#include <algorithm>

#include "base/types.h"
#include "codegen/schedule/schedule.h"

namespace ingot::codegen {

// Tells each kernel that streams weights where the next one's are. They would otherwise come from DRAM only
// once that kernel is resident, which a large block delays until this one has ended.
void prefetch_weights(Program& program) {
  constexpr int64_t kMostBytes = 6 << 20;  // about what DRAM delivers in the meantime
  std::optional<Access> next;
  for (auto step = program.steps.rbegin(); step != program.steps.rend(); ++step) {
    std::optional<Access> own = next;
    for (Variant& variant : step->variants) {
      const std::optional<View> weights = variant.problem->streamed_weights();
      if (!weights || step->prepares()) continue;
      variant.hints.next_weights = next;
      if (!weights->is_settled() || !weights->layout.is_static()) continue;
      const int64_t bytes = bytes_for(weights->dtype, weights->layout.span().constant()) / 16 * 16;
      if (bytes > 0) own = {*weights, false, std::min(bytes, kMostBytes)};
    }
    next = own;
  }
}

// Of a large result, L2 keeps the part that was written last. So its reader starts at that end.
void alternate_directions(Program& program) {
  std::map<int, std::pair<size_t, bool>> written;  // by buffer: the last step, and whether it went backwards
  for (size_t i = 0; i < program.steps.size(); ++i) {
    if (program.steps[i].prepares()) continue;
    for (Variant& variant : program.steps[i].variants) {
      std::pair<size_t, bool> latest{0, true};
      for (const int buffer : variant.problem->footprint.buffers(false)) {
        if (const auto found = written.find(buffer);
            found != written.end() && found->second.first >= latest.first)
          latest = found->second;
      }
      variant.hints.backwards = variant.problem->can_reverse() && !latest.second;
      for (const int buffer : variant.problem->footprint.buffers(true))
        written[buffer] = {i, variant.hints.backwards};
    }
  }
}

}  // namespace ingot::codegen
