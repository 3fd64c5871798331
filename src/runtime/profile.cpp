// A launch alone would miss the caches and the overlap that it has in a run. So the run is cut into short
// graphs, and a launch's time is that of the graph which it ends, less that of the same graph without it.
#include "runtime/profile.h"

#include <algorithm>
#include <numeric>

#include "runtime/transfer.h"

namespace ingot::runtime {
namespace {

constexpr int kPieceLaunches = 5, kMostTakes = 15;
constexpr double kSecondsForEachCutting = 0.5;

// The whole run, as graphs.
struct Cutting {
  std::vector<gpu::Executable> graphs;
  std::vector<std::vector<double>> takes;  // by graph

  void add(gpu::Device& device, std::span<const gpu::BoundLaunch> launches) {
    graphs.push_back(device.build({launches.begin(), launches.end()}));
    takes.emplace_back();
  }

  double median(size_t graph) {
    std::vector<double>& seconds = takes[graph];
    std::sort(seconds.begin(), seconds.end());
    return seconds[seconds.size() / 2];
  }
};

// So that a length or a sum does not grow with each repeat of the run. Large tensors are left as they are:
// copying them would empty L2, and a cache is only written at the same places again.
class SavedState {
 public:
  SavedState(const LoadedPlan& loaded, const gpu::Bindings& bindings, gpu::Stream stream)
      : device_(*loaded.device), stream_(stream) {
    constexpr int64_t kMostBytes = 1 << 20;
    for (const plan::State& state : loaded.plan.states) {
      const int64_t bytes = loaded.plan.buffers[state.buffer].bytes;
      if (bytes == 0 || bytes > kMostBytes) continue;
      copies_.push_back({bindings.buffers[state.buffer], device_.allocate(bytes), bytes});
      device_.copy(copies_.back().memory.address, copies_.back().place, bytes, stream_);
    }
  }

  void restore() const {
    for (const auto& [place, memory, bytes] : copies_) device_.copy(place, memory.address, bytes, stream_);
  }

 private:
  struct Copy {
    gpu::Address place;
    gpu::Memory memory;
    int64_t bytes;
  };

  gpu::Device& device_;
  gpu::Stream stream_;
  std::vector<Copy> copies_;
};

}  // namespace

std::vector<Timing> time_launches(const LoadedPlan& loaded, const Call& call, const gpu::Bindings& bindings) {
  gpu::Device& device = *loaded.device;
  gpu::Binder binder(device, loaded.sizes);
  binder.sizes.set_symbols(call.symbols);
  const std::vector<gpu::BoundLaunch> bound = loaded.bind_run(binder, bindings);
  const std::span launches(bound);
  std::vector<Timing> timings;
  loaded.for_each_active(binder, [&](size_t index) { timings.push_back({static_cast<int>(index)}); });

  const gpu::Executable whole = device.build(bound);
  const SavedState state(loaded, bindings, call.stream);
  const gpu::Drain drain(device, call.stream);  // before the copies of the state go
  const auto take = [&](Cutting& cutting) {
    copy_inputs(loaded, call, bindings), state.restore();
    device.replay(whole, call.stream);  // keeps the device busy while the host enqueues the pieces
    copy_inputs(loaded, call, bindings), state.restore();
    const std::vector<double> seconds = device.time(cutting.graphs, call.stream);
    for (size_t i = 0; i < seconds.size(); ++i) cutting.takes[i].push_back(seconds[i]);
    return std::accumulate(seconds.begin(), seconds.end(), 0.0);
  };

  for (size_t phase = 0; phase < std::min<size_t>(kPieceLaunches, bound.size()); ++phase) {
    Cutting with, without;
    size_t first = 0;
    for (size_t last = phase; last < bound.size(); first = last + 1, last += kPieceLaunches) {
      with.add(device, launches.subspan(first, last + 1 - first));
      without.add(device, launches.subspan(first, last - first));
      without.add(device, launches.subspan(last, 1));
    }
    // The rest of the run, so that every take leaves the caches alike.
    for (Cutting* cutting : {&with, &without}) cutting->add(device, launches.subspan(first));
    double spent = 0;
    for (int i = 0; i < kMostTakes && spent < kSecondsForEachCutting; ++i)
      spent += take(with) + take(without);
    for (size_t piece = 0, last = phase; last < bound.size(); ++piece, last += kPieceLaunches)
      timings[last].seconds = std::max(with.median(piece) - without.median(2 * piece), 0.0);
  }
  return timings;
}

}  // namespace ingot::runtime
