#include "runtime/prepare.h"

#include <algorithm>
#include <utility>

namespace ingot::runtime {
namespace {

bool any_marked(const std::vector<int>& buffers, const std::vector<bool>& marks) {
  return std::any_of(buffers.begin(), buffers.end(), [&](int buffer) { return marks[buffer]; });
}

}  // namespace

std::vector<bool> affected_launches(const plan::Plan& plan, const std::vector<bool>& changed) {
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
  return affected;
}

PreparedWeights::PreparedWeights(const Program& program, bool poison)
    : program_(program),
      memory_(program.device->allocate(program.plan.persistent_bytes)),
      fault_(*program.device),
      poison_(poison) {
  if (poison) program.device->fill(memory_.address, 0xFF, program.plan.persistent_bytes, nullptr);
}

void PreparedWeights::update(const std::vector<HostTensor>& values, const std::vector<bool>& changed) {
  const plan::Plan& plan = program_.plan;
  gpu::Device& device = *program_.device;
  const bool everything = !complete_;
  const std::vector<bool> selected =
      everything ? std::vector<bool>(plan.prepare.size(), true) : affected_launches(plan, changed);
  gpu::Memory scratch;
  if (std::find(selected.begin(), selected.end(), true) != selected.end()) {
    scratch = device.allocate(plan.scratch_bytes);
    if (poison_) device.fill(scratch.address, 0xFF, plan.scratch_bytes, nullptr);
  }
  const gpu::Bindings bindings{
      {}, program_.place_buffers(0, memory_.address, scratch.address), fault_.address()};
  const auto upload = [&](int buffer, const HostTensor& value) {
    device.upload(bindings.buffers[buffer], value.data.get(), value.bytes(), nullptr);
  };

  complete_ = false;
  std::vector<const HostTensor*> awaited(
      plan.buffers.size());  // weights in Scratch, until their first reader
  for (size_t i = 0; i < plan.weights.size(); ++i) {
    const int buffer = plan.weights[i].buffer;
    if (buffer < 0) continue;
    if (plan.buffers[buffer].storage == plan::Storage::Scratch) {
      awaited[buffer] = &values[i];
    } else if (everything || changed[i]) {
      upload(buffer, values[i]);
    }
  }
  for (size_t i = 0; i < plan.prepare.size(); ++i) {
    const plan::Launch& launch = plan.prepare[i];
    if (!selected[i] || !is_active(launch, {})) continue;
    for (const int buffer : launch.reads) {
      if (const HostTensor* value = std::exchange(awaited[buffer], nullptr)) upload(buffer, *value);
    }
    device.launch(program_.bind(launch, bindings), nullptr);
  }
  device.synchronize(nullptr);
  fault_.report(plan, ErrorKind::Weight, "while preparing the weights: ");
  complete_ = true;
}

}  // namespace ingot::runtime
