#include <algorithm>
#include <cstdio>
#include <deque>

#include "base/format.h"
#include "base/types.h"
#include "gpu/trace.h"
#include "runtime/device_weights.h"
#include "runtime/gpu_entry.h"
#include "runtime/state.h"

namespace ingot::runtime {
namespace {

bool any_on_host(std::span<const TensorView> tensors) {
  return std::ranges::any_of(tensors, [](const auto& t) { return t.device == TensorView::kHost; });
}

// An arena, which other models may share, the state, and the entry points that address them. Its calls take
// turns.
class GpuContext final : public Context {
 public:
  GpuContext(std::span<const plan::Plan> plans, const std::deque<LoadedPlan>& loaded, DeviceWeights& weights,
             std::shared_ptr<Arena> arena, bool poison)
      : head_(plans[0]),
        device_(*loaded[0].device),
        weights_(weights),
        arena_(std::move(arena)),
        fault_(device_),
        states_(states_of(plans)),
        state_(states_.empty() ? gpu::Memory{} : device_.allocate(head_.state_bytes)) {
    for (const LoadedPlan& each : loaded) entries_.emplace_back(each, fault_.address(), poison);
    std::unique_lock lock(arena_->mutex);
    arena_->reserve(head_.arena_bytes);
    lock.unlock();
    weights_.add_reader(*arena_);
  }

  ~GpuContext() override {
    try {
      const std::lock_guard lock(arena_->mutex);
      report_earlier_faults();
    } catch (const Error& error) {
      // No call is left to raise a fault. Otherwise the device is lost or shut down, and uses the arena no
      // more.
      if (error.kind() == ErrorKind::Input) std::fprintf(stderr, "ingot: %s\n", error.what());
    }
    weights_.remove_reader(*arena_);
    gpu::release_unused();
  }

  void run(const Call& call) override {
    const gpu::TraceRange range("run");
    const std::unique_lock lock = weights_.admit(*arena_);
    GpuEntry& entry = placed_entry(call);
    const bool touches_host = any_on_host(call.inputs) || any_on_host(call.outputs);
    // A capture admits neither a graph launch nor a wait for an event from outside it.
    if (device_.is_capturing(call.stream)) {
      if (touches_host)
        fail(ErrorKind::Input, "a call inside a graph capture needs all its tensors on the GPU");
      entry.enqueue(call, nullptr);
      return keep_for_capture(call.stream, entry.resources());
    }

    // A call that will wait anyway waits first too, so that it is not blamed for an earlier call's fault.
    if (touches_host || fault_.is_set()) report_earlier_faults();
    LaunchGraph* graph = entry.find_graph(call);
    size_t direct = 0;
    take_turn(call.stream, [&] { direct = entry.enqueue(call, graph); });
    entry.note_direct(call, direct);
    if (touches_host) {
      arena_->wait();
      fault_.report(head_, ErrorKind::Input, "");
    }
  }

  void reset(const SymbolValues& settled, gpu::Stream stream) override {
    const std::unique_lock lock = weights_.admit(*arena_);
    const auto enqueue = [&] { clear_states(settled, stream), copy_first_values(stream); };
    if (!device_.is_capturing(stream)) return take_turn(stream, enqueue);
    enqueue();
    keep_for_capture(stream, {});
  }

  void start() override {
    const std::unique_lock lock = weights_.admit(*arena_);
    const gpu::OwnStream own = device_.create_stream();
    device_.fill(state_.address, 0, head_.state_bytes, own.get());
    copy_first_values(own.get());
    device_.synchronize(own.get());
  }

  void synchronize() override {
    const std::lock_guard lock(arena_->mutex);
    report_earlier_faults();
  }

  bool has_fault() const override { return fault_.is_set(); }

  std::vector<Timing> profile(const Call& call) override {
    const std::unique_lock lock = weights_.admit(*arena_);
    GpuEntry& entry = placed_entry(call);
    report_earlier_faults();
    const gpu::Drain drain(device_, call.stream);
    std::vector<Timing> timings = entry.profile(call);
    fault_.report(head_, ErrorKind::Input, "");
    return timings;
  }

 private:
  GpuEntry& placed_entry(const Call& call) {
    GpuEntry& entry = entries_.at(call.entry);
    entry.place({arena_->reserve(head_.arena_bytes), weights_.memory().address, state_.address});
    return entry;
  }

  template <class Enqueue>
  void take_turn(gpu::Stream stream, const Enqueue& enqueue) {
    device_.batch([&] {
      arena_->begin_turn(stream);
      try {
        enqueue();
      } catch (...) {
        arena_->end_turn(stream);  // what was enqueued still uses the arena
        throw;
      }
      arena_->end_turn(stream);
    });
  }

  // Only what runs have used, since a cache is sized for the largest batch. A fill costs the host as much as
  // a short gap costs the device.
  void clear_states(const SymbolValues& settled, gpu::Stream stream) {
    constexpr int64_t kShortGap = 8 << 20;
    int64_t begin = 0, end = 0;
    for (const auto& [state, offset] : states_) {
      const auto shape = used_shape(*state, settled);
      if (!shape || state->first >= 0) continue;
      if (offset > end + kShortGap) {
        device_.fill(state_.address + begin, 0, end - begin, stream);
        begin = offset;
      }
      end = std::max(end, offset + bytes_for(state->dtype, count_elements(*shape)));
    }
    device_.fill(state_.address + begin, 0, end - begin, stream);
  }

  void copy_first_values(gpu::Stream stream) {
    for (const auto& [state, offset] : states_) {
      if (state->first < 0) continue;
      const plan::Weight& first = head_.weights[state->first];
      device_.copy(state_.address + offset, weights_.memory().address + head_.buffers[first.buffer].offset,
                   bytes_for(first.dtype, count_elements(first.shape)), stream);
    }
  }

  void keep_for_capture(gpu::Stream stream, gpu::Resources used) {
    used.insert(used.end(),
                {weights_.memory().owner, arena_->memory().owner, fault_.memory().owner, state_.owner});
    device_.keep_for_capture(stream, std::move(used));
  }

  void report_earlier_faults() {
    arena_->wait();
    fault_.report(head_, ErrorKind::Input, "in an earlier call: ");
  }

  const plan::Plan& head_;
  gpu::Device& device_;
  DeviceWeights& weights_;
  std::shared_ptr<Arena> arena_;
  FaultWord fault_;
  std::vector<StateTensor> states_;
  gpu::Memory state_;
  std::deque<GpuEntry> entries_;
};

std::deque<LoadedPlan> load_all(std::span<const plan::Plan> plans,
                                const std::shared_ptr<gpu::Device>& device) {
  std::deque<LoadedPlan> loaded;
  for (const plan::Plan& plan : plans) loaded.emplace_back(plan, plans[0].headers, device);
  return loaded;
}

class GpuExecutor final : public Executor {
 public:
  GpuExecutor(std::span<const plan::Plan> plans, const std::shared_ptr<gpu::Device>& device, bool poison)
      : plans_(plans), loaded_(load_all(plans, device)), weights_(loaded_[0], poison), poison_(poison) {}

  void set_weights(const std::vector<WeightValue>& values, const std::vector<bool>& changed) override {
    weights_.update(values, changed);
  }

  std::unique_ptr<Context> new_context(std::shared_ptr<Arena> arena) override {
    return std::make_unique<GpuContext>(plans_, loaded_, weights_, std::move(arena), poison_);
  }

 private:
  std::span<const plan::Plan> plans_;
  std::deque<LoadedPlan> loaded_;
  DeviceWeights weights_;
  bool poison_;
};

}  // namespace

std::unique_ptr<Executor> make_gpu_executor(std::span<const plan::Plan> plans,
                                            const std::shared_ptr<gpu::Device>& device, bool poison) {
  return std::make_unique<GpuExecutor>(plans, device, poison);
}

}  // namespace ingot::runtime
