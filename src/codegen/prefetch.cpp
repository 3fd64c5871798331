// Tells each Hopper matmul where the next one's weights are. They would otherwise come from DRAM only once
// that kernel is resident, which a large block delays until this one has ended.
#include <algorithm>

#include "codegen/program.h"

namespace ingot::codegen {

void link_prefetches(const std::vector<std::vector<Rendered*>>& run) {
  // About what DRAM delivers in the meantime.
  constexpr int64_t kMostBytes = 6 << 20;
  std::optional<std::pair<plan::Pointer, int64_t>> next;
  for (auto step = run.rbegin(); step != run.rend(); ++step) {
    auto own = next;
    for (Rendered* kernel : *step) {
      if (!kernel->prefetch) continue;
      plan::Launch& launch = kernel->launch;
      auto& pointer = std::get<plan::Pointer>(launch.arguments[*kernel->prefetch]);
      if (kernel->weight_bytes > 0) own = {pointer, std::min(kernel->weight_bytes, kMostBytes)};
      // Beside few blocks, the next kernel is resident early and fetches for itself.
      if (!next || launch.grid[0].max() <= kMultiprocessors / 2) continue;
      pointer = next->first;
      if (std::find(launch.reads.begin(), launch.reads.end(), pointer.buffer) == launch.reads.end())
        launch.reads.push_back(pointer.buffer);
      launch.arguments[*kernel->prefetch + 1] = plan::Integer{next->second};
    }
    next = own;
  }
}

}  // namespace ingot::codegen
