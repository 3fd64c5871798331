#include "runtime/loaded_plan.h"

#include <algorithm>
#include <atomic>

#include "base/format.h"
#include "base/lists.h"
#include "target/target.h"

namespace ingot::runtime {
namespace {

std::atomic_ref<uint32_t> word_in(const gpu::Memory& memory) {
  return std::atomic_ref(*static_cast<uint32_t*>(memory.host));
}

// A launch may start early if all its edges allow it, and those that it would inherit from a skipped launch.
// With dependent launch every kernel waits by itself, so one without edges may overlap whatever is before it.
std::vector<bool> dependent_launches(const plan::Plan& plan) {
  std::vector<bool> dependent;
  const auto allows = [&](const plan::Edge& edge) {
    const plan::Launch& earlier = plan.run[edge.launch];
    const auto has_blocks = [](const Size& blocks) { return blocks.min() > 0; };
    const bool always_runs = earlier.when.always() && std::ranges::all_of(earlier.grid, has_blocks);
    return edge.dependent && (always_runs || dependent[edge.launch] || earlier.after.empty());
  };
  for (const plan::Launch& launch : plan.run) {
    dependent.push_back(launch.after.empty() ? target_named(plan.target).has_dependent_launch
                                             : std::ranges::all_of(launch.after, allows));
  }
  return dependent;
}

}  // namespace

LoadedPlan::LoadedPlan(const plan::Plan& source, const std::map<std::string, std::string>& headers,
                       std::shared_ptr<gpu::Device> on)
    : plan(source),
      device(std::move(on)),
      lendable(lendable_buffers(plan)),
      has_parameters(std::ranges::any_of(plan.buffers, is_callers)),
      is_dependent_(dependent_launches(plan)) {
  for (const plan::Kernel& kernel : plan.kernels) functions.push_back(device->load(kernel, headers));
  for (const plan::Launch& launch : plan.run) {
    conditions_.push_back(sizes.add(launch.when.margin));
    forms_.emplace_back(launch, functions[launch.kernel], sizes);
    labels_.push_back(launch.layers.empty() ? launch.summary : launch.layers.front() + ": " + launch.summary);
  }
}

std::vector<gpu::Address> LoadedPlan::place_buffers(const Blocks& blocks) const {
  const std::array starts{blocks.arena, blocks.persistent, gpu::Address{0}, gpu::Address{0}, blocks.state};
  return transformed(plan.buffers, [&](const plan::Buffer& buffer) {
    return starts.at(static_cast<size_t>(buffer.storage)) + buffer.offset;
  });
}

void LoadedPlan::list_extents(const plan::Launch& launch, const gpu::Bindings& bindings,
                              gpu::BoundLaunch& bound) const {
  if (!device->traits.is_emulated) return;
  const auto allow = [&](int buffer, bool writable) {
    const plan::Buffer& place = plan.buffers[buffer];
    const int64_t bytes = bindings.is_lent(buffer) ? bindings.lent[buffer] : place.bytes;
    bound.extents.push_back(
        {bindings.buffers[buffer], bytes, writable, place.storage != plan::Storage::Arena});
  };
  bound.extents.clear();
  for (const int buffer : launch.writes) allow(buffer, true);
  for (const int buffer : launch.reads) allow(buffer, false);
  bound.extents.push_back({bindings.error_word, sizeof(uint32_t), true});
}

void LoadedPlan::bind(size_t index, gpu::Binder& binder, const gpu::Bindings& bindings,
                      gpu::BoundLaunch& bound, std::vector<gpu::Reference>* references) const {
  binder.bind(forms_[index], bindings, bound, references);
  bound.is_dependent = is_dependent_[index];
  bound.label = labels_[index].c_str();
  list_extents(plan.run[index], bindings, bound);
}

std::vector<gpu::BoundLaunch> LoadedPlan::bind_run(gpu::Binder& binder, const gpu::Bindings& bindings) const {
  std::vector<gpu::BoundLaunch> bound;
  for_each_active(binder, [&](size_t index) { bind(index, binder, bindings, bound.emplace_back()); });
  return bound;
}

bool is_active(const plan::Launch& launch, const SymbolValues& symbols) {
  const auto has_blocks = [&](const Size& blocks) { return blocks.evaluate(symbols) > 0; };
  return launch.when.holds(symbols) && std::ranges::all_of(launch.grid, has_blocks);
}

FaultWord::FaultWord(gpu::Device& device) : memory_(device.allocate_mapped(sizeof(uint32_t))) {
  word_in(memory_) = 0;
}

bool FaultWord::is_set() const { return word_in(memory_) != 0; }

void FaultWord::report(const plan::Plan& plan, ErrorKind kind, std::string_view prefix) {
  const uint32_t fault = word_in(memory_).exchange(0);
  if (fault == 0) return;
  if (fault > plan.faults.size()) fail(ErrorKind::Internal, "a kernel reported the unknown fault {}", fault);
  fail(kind, "{}{}", prefix, plan.faults[fault - 1]);
}

}  // namespace ingot::runtime
