#include "runtime/graph_cache.h"

#include <algorithm>
#include <set>

#include "base/parallel.h"
#include "target/target.h"

namespace ingot::runtime {
namespace {

constexpr uint64_t kSoon = 256, kLongAgo = 1024;  // in calls
// Replacing a graph takes more evidence, or traffic of a few hundred shapes would never stop building.
constexpr int kStreakToBuild = 2, kStreakToReplace = 8;

// A graph costs the host about as much as a direct launch, and a copy as much as a few updates of the graph.
constexpr int kFewestInGraph = 4, kMostUpdatesForPort = 4;

bool can_update_graphs(const plan::Plan& plan) { return target_named(plan.target).vendor == Vendor::Nvidia; }

// Gives the launches that happen their edges, so that independent branches run side by side. `active` has
// their indices in the plan. A launch that is skipped hands its edges on.
void connect(const plan::Plan& plan, const std::vector<size_t>& active,
             std::vector<gpu::BoundLaunch>& launches) {
  std::vector<std::set<int>> ends(plan.run.size());  // what a launch that follows this one must wait for
  for (size_t index = 0, position = 0; position < active.size(); ++index) {
    for (const plan::Edge& edge : plan.run[index].after)
      ends[index].insert(ends[edge.launch].begin(), ends[edge.launch].end());
    if (index != active[position]) continue;
    launches[position].after.emplace(ends[index].begin(), ends[index].end());
    ends[index] = {static_cast<int>(position++)};
  }
}

}  // namespace

bool gains_from_graph(const LoadedPlan& loaded, size_t launches) {
  return launches >= kFewestInGraph && (can_update_graphs(loaded.plan) || !loaded.has_parameters);
}

LaunchGraph::LaunchGraph(const LoadedPlan& loaded, const SymbolValues& symbols, const gpu::Bindings& bindings)
    : loaded_(loaded), lendable_(loaded.lendable) {
  const plan::Plan& plan = loaded.plan;
  gpu::Binder binder(*loaded.device, loaded.sizes);
  binder.sizes.set_symbols(symbols);
  std::vector<gpu::BoundLaunch> launches;
  std::vector<size_t> active;
  std::vector<int> uses(plan.buffers.size());
  loaded.for_each_active(binder, [&](size_t index) {
    const plan::Launch& launch = plan.run[index];
    Movable& movable = movable_.emplace_back(Movable{launches.size(), &launch});
    loaded.bind(index, binder, bindings, movable.bound, &movable.references);
    launches.push_back(movable.bound), active.push_back(index);
    for (const auto* buffers : {&launch.reads, &launch.writes}) {
      for (const int buffer : *buffers) ++uses[buffer];
    }
  });
  connect(plan, active, launches);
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

LaunchGraph* GraphCache::find(const SymbolValues& symbols) {
  ++calls_;
  if (built_.valid() && built_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) take_built();
  const auto found = entries_.find(symbols);
  if (found == entries_.end()) return nullptr;
  found->second.last_call = calls_;
  return found->second.graph.get();
}

int GraphCache::streak_of(const SymbolValues& symbols) {
  constexpr int kBits = 10;
  constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  sightings_.resize(1 << kBits);
  uint64_t hash = 1;
  for (const auto& [name, value] : symbols) hash = (hash + value) * kGoldenRatio;
  Sighting& seen = sightings_[hash >> (64 - kBits)];
  const bool goes_on = seen.hash == hash && calls_ - seen.last_call <= kSoon;
  seen = {hash, calls_, goes_on ? std::min(seen.streak + 1, kStreakToReplace) : 1};
  return seen.streak;
}

void GraphCache::note_miss(const SymbolValues& symbols, const std::function<gpu::Bindings()>& bindings) {
  // A static model has no other shape to wait for.
  const int streak = symbols.empty() ? kStreakToBuild : streak_of(symbols);
  const bool is_full = entries_.size() == kMostGraphs;
  if (built_.valid() || streak < (is_full ? kStreakToReplace : kStreakToBuild) || entries_.contains(symbols))
    return;
  std::unique_ptr<LaunchGraph> replaced;
  if (is_full) {
    const auto oldest =
        std::ranges::min_element(entries_, {}, [](const auto& entry) { return entry.second.last_call; });
    if (calls_ - oldest->second.last_call < kLongAgo) return;
    replaced = std::move(entries_.extract(oldest).mapped().graph);
  }
  building_ = symbols;
  auto build = [&loaded = loaded_, symbols, addresses = bindings(),
                replaced = std::move(replaced)]() mutable {
    replaced.reset();  // the driver frees a graph once it has finished
    return std::make_unique<LaunchGraph>(loaded, symbols, addresses);
  };
  if (loaded_.device->traits.builds_on_any_thread) {
    built_ = start_in_background(std::move(build));
  } else {
    built_ = std::async(std::launch::deferred, std::move(build));
    take_built();
  }
}

void GraphCache::take_built() {
  Entry& entry = entries_[building_] = {nullptr, calls_};
  try {
    entry.graph = built_.get();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): direct launches serve, and report a lost device
  }
}

void GraphCache::clear() {
  if (built_.valid()) take_built();
  entries_.clear();
}

}  // namespace ingot::runtime
