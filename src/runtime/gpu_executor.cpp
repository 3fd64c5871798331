#include <algorithm>
#include <bit>
#include <cstdio>

#include "base/format.h"
#include "gpu/trace.h"
#include "runtime/device_weights.h"
#include "runtime/graph_cache.h"
#include "runtime/profile.h"
#include "runtime/transfer.h"

namespace ingot::runtime {
namespace {

bool any_on_host(std::span<const TensorView> tensors) {
  return std::ranges::any_of(tensors, [](const auto& t) { return t.device == TensorView::kHost; });
}

// An arena, which other models may share, and the graphs that address it. Its calls take turns.
class GpuContext final : public Context {
 public:
  GpuContext(const LoadedPlan& loaded, DeviceWeights& weights, std::shared_ptr<Arena> arena, bool poison)
      : loaded_(loaded),
        device_(*loaded.device),
        poison_(poison),
        weights_(weights),
        arena_(std::move(arena)),
        fault_(device_),

        binder_(device_, loaded.sizes),
        graphs_(loaded) {
    std::unique_lock lock(arena_->mutex);
    reserve_arena();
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
    reserve_arena();
    const bool touches_host = any_on_host(call.inputs) || any_on_host(call.outputs);
    if (device_.is_capturing(call.stream)) {
      if (touches_host)
        fail(ErrorKind::Input, "a call inside a graph capture needs all its tensors on the GPU");
      return run_in_capture(call);
    }

    // A call that will wait anyway waits first too, so that it is not blamed for an earlier call's fault.
    if (touches_host || fault_.is_set()) report_earlier_faults();
    LaunchGraph* graph = graphs_.find(call.symbols);
    size_t direct = 0;
    device_.batch([&] {
      arena_->begin_turn(call.stream);
      try {
        direct = enqueue(call, graph);
      } catch (...) {
        arena_->end_turn(call.stream);  // what was enqueued still uses the arena
        throw;
      }
      arena_->end_turn(call.stream);
    });
    if (gains_from_graph(loaded_, direct)) graphs_.note_miss(call.symbols, [&] { return in_arena(); });
    if (touches_host) {
      arena_->wait();
      fault_.report(loaded_.plan, ErrorKind::Input, "");
    }
  }

  void synchronize() override {
    const std::lock_guard lock(arena_->mutex);
    report_earlier_faults();
  }

  std::vector<Timing> profile(const Call& call) override {
    const std::unique_lock lock = weights_.admit(*arena_);
    reserve_arena();
    report_earlier_faults();
    const gpu::Drain drain(device_, call.stream);
    if (poison_) device_.fill(arena_address_, 0xFF, loaded_.plan.arena_bytes, call.stream);
    gpu::Bindings bindings = in_arena();
    for (const plan::Port& port : loaded_.plan.inputs) {
      if (is_callers(loaded_.plan.buffers[port.buffer]))
        bindings.buffers[port.buffer] = staging_for(port.buffer);
    }
    std::vector<Timing> timings = time_launches(loaded_, call, bindings);
    fault_.report(loaded_.plan, ErrorKind::Input, "");
    return timings;
  }

 private:
  // Room for an input that has none in the arena. It gets that the first time that kernels cannot read the
  // caller's tensor in place.
  gpu::Address staging_for(int buffer) {
    gpu::Memory& memory = staged_[buffer];
    if (!memory.owner) memory = device_.allocate(loaded_.plan.buffers[buffer].bytes);
    return memory.address;
  }

  void reserve_arena() {
    const gpu::Address address = arena_->reserve(loaded_.plan.arena_bytes);
    if (address == arena_address_) return;
    graphs_.clear();
    arena_address_ = address;
    bindings_ = in_arena();
  }

  gpu::Bindings in_arena() const {
    const plan::Plan& plan = loaded_.plan;
    gpu::Bindings bindings{loaded_.place_buffers(arena_address_, weights_.memory().address), fault_.address(),
                           std::vector<int64_t>(plan.buffers.size())};
    // A tensor map needs some address, and each call replaces it.
    for (const plan::Port& port : plan.inputs) {
      if (is_callers(plan.buffers[port.buffer])) bindings.buffers[port.buffer] = arena_address_;
    }
    return bindings;
  }

  // Kernels work on the caller's own tensors where they can.
  void lend(const Call& call, const std::vector<bool>& lendable) {
    const plan::Plan& plan = loaded_.plan;
    const auto place = [&](const TensorView& tensor, const plan::Port& port, bool may_lend) {
      const plan::Buffer& buffer = plan.buffers[port.buffer];
      const int64_t bytes = bindings_.lent[port.buffer] = may_lend ? usable_bytes(loaded_, tensor, port) : 0;
      bindings_.buffers[port.buffer] = bytes > 0            ? std::bit_cast<gpu::Address>(tensor.data)
                                       : is_callers(buffer) ? staging_for(port.buffer)
                                                            : arena_address_ + buffer.offset;
    };
    for (size_t i = 0; i < call.inputs.size(); ++i)
      place(call.inputs[i], plan.inputs[i], lendable[plan.inputs[i].buffer]);
    for (size_t i = 0; i < call.outputs.size(); ++i) {
      const plan::Port& port = plan.outputs[i];
      place(call.outputs[i], port, lendable[port.buffer] && !shares_memory(call, call.outputs[i]));
    }
  }

  // The GPU starts on the first kernel while the host binds the next.
  size_t launch_directly(const Call& call) {
    binder_.sizes.set_symbols(call.symbols);
    if (device_.traits.is_emulated) {
      const std::vector<gpu::BoundLaunch> launches = loaded_.bind_run(binder_, bindings_);
      device_.replay(device_.build(launches), call.stream);
      return launches.size();
    }
    size_t count = 0;
    loaded_.for_each_active(binder_, [&](size_t index) {
      loaded_.bind(index, binder_, bindings_, bound_);
      // The caller's last kernel may be writing a parameter. A graph starts after it anyway.
      if (count == 0 && loaded_.has_parameters) bound_.is_dependent = false;
      device_.launch(bound_, call.stream);
      ++count;
    });
    return count;
  }

  // Without a graph it launches the kernels one by one, and gives their number.
  size_t enqueue(const Call& call, LaunchGraph* graph) {
    lend(call, graph != nullptr ? graph->lendable() : loaded_.lendable);
    if (poison_) {
      device_.fill(arena_address_, 0xFF, loaded_.plan.arena_bytes, call.stream);
      for (const plan::Port& port : loaded_.plan.outputs)
        device_.fill(bindings_.buffers[port.buffer], 0xFF, bindings_.lent[port.buffer], call.stream);
    }
    copy_inputs(loaded_, call, bindings_);
    if (graph != nullptr) graph->launch(binder_, bindings_, call.stream);
    const size_t direct = graph != nullptr ? 0 : launch_directly(call);
    copy_outputs(loaded_, call, bindings_);
    return direct;
  }

  // A capture admits neither a graph launch nor a wait for an event from outside it.
  void run_in_capture(const Call& call) {
    enqueue(call, nullptr);
    gpu::Resources used = loaded_.functions;
    used.insert(used.end(), {weights_.memory().owner, arena_->memory().owner, fault_.memory().owner});
    for (const auto& [buffer, memory] : staged_) used.push_back(memory.owner);
    device_.keep_for_capture(call.stream, std::move(used));
  }

  void report_earlier_faults() {
    arena_->wait();
    fault_.report(loaded_.plan, ErrorKind::Input, "in an earlier call: ");
  }

  const LoadedPlan& loaded_;
  gpu::Device& device_;
  bool poison_;
  DeviceWeights& weights_;
  std::shared_ptr<Arena> arena_;
  gpu::Address arena_address_ = 0;  // as `bindings_` and the graphs have it
  FaultWord fault_;
  std::map<int, gpu::Memory> staged_;  // by buffer
  gpu::Bindings bindings_;             // with the ports where the latest call had them
  gpu::Binder binder_;
  gpu::BoundLaunch bound_;  // each direct launch in turn, so that a call allocates nothing
  GraphCache graphs_;
};

class GpuExecutor final : public Executor {
 public:
  GpuExecutor(const plan::Plan& plan, std::shared_ptr<gpu::Device> device, bool poison)
      : loaded_(plan, std::move(device)), weights_(loaded_, poison), poison_(poison) {}

  void set_weights(const std::vector<WeightValue>& values, const std::vector<bool>& changed) override {
    weights_.update(values, changed);
  }

  std::unique_ptr<Context> new_context(std::shared_ptr<Arena> arena) override {
    return std::make_unique<GpuContext>(loaded_, weights_, std::move(arena), poison_);
  }

 private:
  LoadedPlan loaded_;
  DeviceWeights weights_;
  bool poison_;
};

}  // namespace

std::unique_ptr<Executor> make_gpu_executor(const plan::Plan& plan, std::shared_ptr<gpu::Device> device,
                                            bool poison) {
  return std::make_unique<GpuExecutor>(plan, std::move(device), poison);
}

}  // namespace ingot::runtime
