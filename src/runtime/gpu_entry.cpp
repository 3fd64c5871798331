#include "runtime/gpu_entry.h"

#include <bit>

#include "runtime/profile.h"
#include "runtime/transfer.h"

namespace ingot::runtime {

GpuEntry::GpuEntry(const LoadedPlan& loaded, gpu::Address error_word, bool poison)
    : loaded_(loaded),
      device_(*loaded.device),
      error_word_(error_word),
      poison_(poison),
      binder_(device_, loaded.sizes),
      graphs_(loaded) {}

void GpuEntry::place(const Blocks& blocks) {
  if (blocks == blocks_) return;
  graphs_.clear();
  blocks_ = blocks;
  bindings_ = in_arena();
}

// Room for an input that has none in the arena. It gets that the first time that kernels cannot read the
// caller's tensor in place.
gpu::Address GpuEntry::staging_for(int buffer) {
  gpu::Memory& memory = staged_[buffer];
  if (!memory.owner) memory = device_.allocate(loaded_.plan.buffers[buffer].bytes);
  return memory.address;
}

gpu::Bindings GpuEntry::in_arena() const {
  const plan::Plan& plan = loaded_.plan;
  gpu::Bindings bindings{loaded_.place_buffers(blocks_), error_word_,
                         std::vector<int64_t>(plan.buffers.size())};
  // A tensor map needs some address, and each call replaces it.
  for (const plan::Port& port : plan.inputs) {
    if (is_callers(plan.buffers[port.buffer])) bindings.buffers[port.buffer] = blocks_.arena;
  }
  return bindings;
}

// Kernels work on the caller's own tensors where they can.
void GpuEntry::lend(const Call& call, const std::vector<bool>& lendable) {
  const plan::Plan& plan = loaded_.plan;
  const auto place = [&](const TensorView& tensor, const plan::Port& port, bool may_lend) {
    const plan::Buffer& buffer = plan.buffers[port.buffer];
    const int64_t bytes = bindings_.lent[port.buffer] = may_lend ? usable_bytes(loaded_, tensor, port) : 0;
    bindings_.buffers[port.buffer] = bytes > 0            ? std::bit_cast<gpu::Address>(tensor.data)
                                     : is_callers(buffer) ? staging_for(port.buffer)
                                                          : blocks_.arena + buffer.offset;
  };
  for (size_t i = 0; i < call.inputs.size(); ++i)
    place(call.inputs[i], plan.inputs[i], lendable[plan.inputs[i].buffer]);
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    const plan::Port& port = plan.outputs[i];
    place(call.outputs[i], port, lendable[port.buffer] && !shares_memory(call, call.outputs[i]));
  }
}

// The GPU starts on the first kernel while the host binds the next.
size_t GpuEntry::launch_directly(const Call& call) {
  binder_.sizes.set_symbols(call.symbols);
  if (device_.traits.is_emulated) {
    const std::vector<gpu::BoundLaunch> launches = loaded_.bind_run(binder_, bindings_);
    device_.replay(device_.build(launches), call.stream);
    return launches.size();
  }
  size_t count = 0;
  loaded_.for_each_active(binder_, [&](size_t index) {
    loaded_.bind(index, binder_, bindings_, bound_);
    // The caller's last kernel may be writing a parameter, and the last run's the state. A graph starts after
    // them anyway.
    if (count == 0 && (loaded_.has_parameters || !loaded_.plan.states.empty())) bound_.is_dependent = false;
    device_.launch(bound_, call.stream);
    ++count;
  });
  return count;
}

size_t GpuEntry::enqueue(const Call& call, LaunchGraph* graph) {
  lend(call, graph != nullptr ? graph->lendable() : loaded_.lendable);
  if (poison_) {
    device_.fill(blocks_.arena, 0xFF, loaded_.plan.arena_bytes, call.stream);
    for (const plan::Port& port : loaded_.plan.outputs)
      device_.fill(bindings_.buffers[port.buffer], 0xFF, bindings_.lent[port.buffer], call.stream);
  }
  copy_inputs(loaded_, call, bindings_);
  if (graph != nullptr) graph->launch(binder_, bindings_, call.stream);
  const size_t direct = graph != nullptr ? 0 : launch_directly(call);
  copy_outputs(loaded_, call, bindings_);
  return direct;
}

void GpuEntry::note_direct(const Call& call, size_t launches) {
  if (gains_from_graph(loaded_, launches)) graphs_.note_miss(call.symbols, [&] { return in_arena(); });
}

std::vector<Timing> GpuEntry::profile(const Call& call) {
  if (poison_) device_.fill(blocks_.arena, 0xFF, loaded_.plan.arena_bytes, call.stream);
  gpu::Bindings bindings = in_arena();
  for (const plan::Port& port : loaded_.plan.inputs) {
    if (is_callers(loaded_.plan.buffers[port.buffer]))
      bindings.buffers[port.buffer] = staging_for(port.buffer);
  }
  return time_launches(loaded_, call, bindings);
}

gpu::Resources GpuEntry::resources() const {
  gpu::Resources used = loaded_.functions;
  for (const auto& [buffer, memory] : staged_) used.push_back(memory.owner);
  return used;
}

}  // namespace ingot::runtime
