#include "runtime/launch_graph.h"

#include "target/target.h"

namespace ingot::runtime {
namespace {

// A graph costs the host about as much as a direct launch, and a copy as much as a few updates of the graph.
constexpr int kFewestInGraph = 4, kMostUpdatesForPort = 4;

bool is_callers(const plan::Buffer& buffer) { return buffer.storage == plan::Storage::Caller; }

bool can_update_graphs(const plan::Plan& plan) { return target_named(plan.target).vendor == Vendor::Nvidia; }

}  // namespace

bool gains_from_graph(const plan::Plan& plan, size_t launches) {
  return launches >= kFewestInGraph && (can_update_graphs(plan) || !has_callers_buffers(plan));
}

LaunchGraph::LaunchGraph(const LoadedPlan& loaded, const SymbolValues& symbols, const gpu::Bindings& bindings)
    : loaded_(loaded), lendable_(loaded.lendable) {
  const plan::Plan& plan = loaded.plan;
  gpu::Binder binder(*loaded.device, loaded.sizes);
  binder.sizes.set_symbols(symbols);
  std::vector<gpu::BoundLaunch> launches;
  std::vector<int> uses(plan.buffers.size());
  loaded.for_each_active(binder, [&](size_t index) {
    const plan::Launch& launch = plan.run[index];
    Movable& movable = movable_.emplace_back(Movable{launches.size(), &launch});
    loaded.bind(index, binder, bindings, movable.bound, &movable.references);
    launches.push_back(movable.bound);
    for (const auto* buffers : {&launch.reads, &launch.writes}) {
      for (const int buffer : *buffers) ++uses[buffer];
    }
  });
  graph_ = loaded.device->build(launches);

  const int most_updates = can_update_graphs(plan) ? kMostUpdatesForPort : 0;
  for (size_t i = 0; i < uses.size(); ++i) {
    if (uses[i] > most_updates && !is_callers(plan.buffers[i])) lendable_[i] = false;
  }
  for (Movable& movable : movable_)
    std::erase_if(movable.references, [&](const gpu::Reference& each) { return !lendable_[each.buffer]; });
  std::erase_if(movable_, [](const Movable& movable) { return movable.references.empty(); });
}

void LaunchGraph::launch(gpu::Binder& binder, const gpu::Bindings& bindings, gpu::Stream stream) {
  gpu::Device& device = *loaded_.device;
  for (auto& [position, launch, bound, references, has_moved] : movable_) {
    has_moved = binder.rebind(bindings, references, bound) || has_moved;
    if (!has_moved) continue;
    loaded_.list_extents(*launch, bindings, bound);
    device.update(graph_, position, bound);
    has_moved = false;
  }
  device.replay(graph_, stream);
}

}  // namespace ingot::runtime
