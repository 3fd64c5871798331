#include "runtime/device_weights.h"

#include <utility>

#include "base/format.h"
#include "gpu/trace.h"

namespace ingot::runtime {
namespace {

// Neighbouring buffers of the Persistent block, and their place in the second block.
struct Stretch {
  int64_t offset = 0, aside = 0, bytes = 0;
};

}  // namespace

DeviceWeights::DeviceWeights(const LoadedPlan& loaded, bool poison)
    : loaded_(loaded),
      memory_(loaded.device->allocate(loaded.plan.persistent_bytes)),
      stream_(loaded.device->create_stream()),
      poison_(poison) {
  if (!poison) return;
  loaded.device->fill(memory_.address, 0xFF, loaded.plan.persistent_bytes, stream_.get());
  loaded.device->synchronize(stream_.get());
}

void DeviceWeights::add_reader(Arena& arena) {
  const std::lock_guard lock(gate_);
  readers_.insert(&arena);
}

void DeviceWeights::remove_reader(Arena& arena) {
  const std::lock_guard lock(gate_);
  readers_.erase(&arena);
}

std::unique_lock<std::mutex> DeviceWeights::admit(Arena& arena) {
  gate_.lock();
  gate_.unlock();
  std::unique_lock lock(arena.mutex);
  if (!is_whole_) fail(ErrorKind::Device, "the device failed while weights were set; call set_weights again");
  return lock;
}

// Models that share an arena lock theirs in the same order, that of the set.
DeviceWeights::Stopped DeviceWeights::stop_readers() {
  Stopped locks{std::unique_lock(gate_)};
  for (Arena* arena : readers_) locks.arenas.emplace_back(arena->mutex);
  for (Arena* arena : readers_) arena->wait();
  return locks;
}

void DeviceWeights::update(const std::vector<WeightValue>& values, const std::vector<bool>& changed) {
  const gpu::TraceRange range("set_weights");
  if (!is_whole_) {
    update_in_place({std::vector(values.size(), true), std::vector(loaded_.plan.prepare.size(), true)},
                    values);
  } else {
    const Preparation work = Preparation::after_change(loaded_.plan, changed);
    try {
      update_aside(work, values);
    } catch (const gpu::OutOfMemory&) {
      update_in_place(work, values);
    }
  }
  values_ = values;
}

void DeviceWeights::update_aside(const Preparation& work, const std::vector<WeightValue>& values) {
  const plan::Plan& plan = loaded_.plan;
  gpu::Device& device = *loaded_.device;
  const std::vector<int> written = work.written_buffers(plan);
  std::vector<Stretch> stretches;
  std::vector<int64_t> places;  // in the second block
  int64_t total = 0;
  for (const int index : written) {
    const plan::Buffer& buffer = plan.buffers[index];
    if (stretches.empty() ||
        stretches.back().offset + gpu::aligned_bytes(stretches.back().bytes) != buffer.offset)
      stretches.push_back({buffer.offset, total});
    stretches.back().bytes = buffer.offset + buffer.bytes - stretches.back().offset;
    places.push_back(total);
    total += gpu::aligned_bytes(buffer.bytes);
  }

  const gpu::Memory second = device.allocate(total);
  const gpu::Drain drain(device, stream_.get());
  std::vector<gpu::Address> buffers = loaded_.place_buffers({.persistent = memory_.address});
  for (size_t i = 0; i < written.size(); ++i) buffers[written[i]] = second.address + places[i];
  // A launch may write only a part of a buffer.
  for (const auto& [offset, aside, bytes] : stretches)
    device.copy(second.address + aside, memory_.address + offset, bytes, stream_.get());
  prepare(loaded_, work, values, std::move(buffers), stream_.get(), poison_);

  const auto locks = stop_readers();
  is_whole_ = false;
  for (const auto& [offset, aside, bytes] : stretches)
    device.copy(memory_.address + offset, second.address + aside, bytes, stream_.get());
  device.synchronize(stream_.get());
  is_whole_ = true;
}

// For the first weights, and where there is no room for a second block. Runs wait meanwhile.
void DeviceWeights::update_in_place(const Preparation& work, const std::vector<WeightValue>& values) {
  const auto locks = stop_readers();
  const auto write = [&](const std::vector<WeightValue>& chosen) {
    prepare(loaded_, work, chosen, loaded_.place_buffers({.persistent = memory_.address}), stream_.get(),
            poison_);
    is_whole_ = true;
  };
  const bool was_whole = std::exchange(is_whole_, false);
  try {
    write(values);
  } catch (const gpu::OutOfMemory&) {
    is_whole_ = was_whole;  // Scratch is allocated before anything is written
    throw;
  } catch (const Error&) {
    if (was_whole) write(values_);
    throw;
  }
}

}  // namespace ingot::runtime
