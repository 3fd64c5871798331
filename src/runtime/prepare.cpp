#include "runtime/prepare.h"

#include <algorithm>
#include <utility>

#include "base/lists.h"

namespace ingot::runtime {
namespace {

bool any_marked(const std::vector<int>& buffers, const std::vector<bool>& marks) {
  return std::ranges::any_of(buffers, [&](int buffer) { return marks[buffer]; });
}

void enqueue_preparation(const LoadedPlan& loaded, const Preparation& work,
                         const std::vector<WeightValue>& values, const gpu::Bindings& bindings,
                         gpu::Stream stream) {
  const plan::Plan& plan = loaded.plan;
  gpu::Device& device = *loaded.device;
  const auto upload = [&](int buffer, const WeightValue& value) {
    value.copy_to(device, bindings.buffers[buffer], stream);
  };
  // Weights in Scratch, until their first reader.
  std::vector<const WeightValue*> awaited(plan.buffers.size());
  for (size_t i = 0; i < plan.weights.size(); ++i) {
    const int buffer = plan.weights[i].buffer;
    if (buffer < 0) continue;
    if (plan.buffers[buffer].storage == plan::Storage::Scratch) {
      awaited[buffer] = &values[i];
    } else if (work.weights[i]) {
      upload(buffer, values[i]);
    }
  }
  for (size_t i = 0; i < plan.prepare.size(); ++i) {
    const plan::Launch& launch = plan.prepare[i];
    if (!work.launches[i] || !is_active(launch, {})) continue;
    for (const int buffer : launch.reads) {
      if (const WeightValue* value = std::exchange(awaited[buffer], nullptr)) upload(buffer, *value);
    }
    gpu::BoundLaunch bound = gpu::bind(device, launch, loaded.functions[launch.kernel], {}, bindings);
    loaded.list_extents(launch, bindings, bound);
    device.launch(bound, stream);
  }
}

}  // namespace

Preparation Preparation::after_change(const plan::Plan& plan, const std::vector<bool>& changed) {
  std::vector<bool> dirty(plan.buffers.size()), affected(plan.prepare.size());
  for (size_t i = 0; i < plan.weights.size(); ++i) {
    if (changed[i] && plan.weights[i].buffer >= 0) dirty[plan.weights[i].buffer] = true;
  }
  for (size_t i = 0; i < plan.prepare.size(); ++i) {
    affected[i] = any_marked(plan.prepare[i].reads, dirty);
    if (!affected[i]) continue;
    for (const int buffer : plan.prepare[i].writes) dirty[buffer] = true;
  }
  // Scratch did not outlive the last update, so whatever those launches read from it is made again too.
  std::vector<bool> lost(plan.buffers.size());
  for (size_t i = plan.prepare.size(); i-- > 0;) {
    affected[i] = affected[i] || any_marked(plan.prepare[i].writes, lost);
    if (!affected[i]) continue;
    for (const int buffer : plan.prepare[i].reads)
      lost[buffer] = plan.buffers[buffer].storage == plan::Storage::Scratch;
  }
  return {changed, std::move(affected)};
}

std::vector<int> Preparation::written_buffers(const plan::Plan& plan) const {
  std::vector<int> written;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (weights[i] && plan.weights[i].buffer >= 0) written.push_back(plan.weights[i].buffer);
  }
  for (size_t i = 0; i < launches.size(); ++i) {
    if (launches[i])
      written.insert(written.end(), plan.prepare[i].writes.begin(), plan.prepare[i].writes.end());
  }
  std::erase_if(written, [&](int buffer) {
    return plan.buffers[buffer].storage != plan::Storage::Persistent || plan.buffers[buffer].bytes == 0;
  });
  std::ranges::sort(written, [&](int a, int b) { return plan.buffers[a].offset < plan.buffers[b].offset; });
  written.erase(std::unique(written.begin(), written.end()), written.end());
  return written;
}

void prepare(const LoadedPlan& loaded, const Preparation& work, const std::vector<WeightValue>& values,
             std::vector<gpu::Address> buffers, gpu::Stream stream, bool poison) {
  const plan::Plan& plan = loaded.plan;
  gpu::Device& device = *loaded.device;
  FaultWord fault(device);
  gpu::Memory scratch;
  const gpu::Drain drain(device, stream);
  if (contains(work.launches, true)) {
    scratch = device.allocate(plan.scratch_bytes);
    if (poison) device.fill(scratch.address, 0xFF, plan.scratch_bytes, stream);
  }
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (plan.buffers[i].storage == plan::Storage::Scratch)
      buffers[i] = scratch.address + plan.buffers[i].offset;
  }
  enqueue_preparation(loaded, work, values, {std::move(buffers), fault.address()}, stream);
  device.synchronize(stream);
  fault.report(plan, ErrorKind::Weight, "while preparing the weights: ");
}

}  // namespace ingot::runtime
