// Sets the arguments by which the kernels of a run help each other to find their operands in L2.
#include <algorithm>
#include <map>

#include "codegen/program.h"

namespace ingot::codegen {

namespace {

// Tells each Hopper matmul where the next one's weights are. They would otherwise come from DRAM only once
// that kernel is resident, which a large block delays until this one has ended.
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

// Of a large result, L2 keeps the part that was written last. So its reader starts at that end.
void alternate_directions(const std::vector<std::vector<Rendered*>>& run) {
  std::map<int, std::pair<size_t, bool>> written;  // by buffer: the last step, and whether it went backwards
  for (size_t step = 0; step < run.size(); ++step) {
    for (Rendered* kernel : run[step]) {
      std::pair<size_t, bool> latest{0, true};
      for (const int buffer : kernel->launch.reads) {
        if (const auto found = written.find(buffer);
            found != written.end() && found->second.first >= latest.first)
          latest = found->second;
      }
      const bool backwards = kernel->direction && !latest.second;
      if (backwards) kernel->launch.arguments[*kernel->direction] = plan::Integer{1};
      for (const int buffer : kernel->launch.writes) written[buffer] = {step, backwards};
    }
  }
}

}  // namespace

void link_neighbours(const std::vector<std::vector<Rendered*>>& run) {
  link_prefetches(run);
  alternate_directions(run);
}

}  // namespace ingot::codegen
