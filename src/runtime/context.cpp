#include "runtime/context.h"

#include <algorithm>

#include "base/format.h"
#include "runtime/transfer.h"

namespace ingot::runtime {
namespace {

bool any_on_host(std::span<const TensorView> tensors) {
  return std::any_of(tensors.begin(), tensors.end(),
                     [](const auto& t) { return t.device == TensorView::kHost; });
}

}  // namespace

Context::Context(const Program& program, gpu::Address weights, std::shared_ptr<Arena> arena, bool poison)
    : program_(program),
      device_(*program.device),
      poison_(poison),
      weights_(weights),
      arena_(std::move(arena)),
      fault_(device_) {
  enter_arena();
}

std::unique_lock<std::mutex> Context::enter_arena() {
  std::unique_lock lock(arena_->mutex);
  const gpu::Address address = arena_->reserve(program_.plan.arena_bytes);
  if (address != arena_address_ || bindings_.buffers.empty()) {
    graphs_.clear();
    bindings_ = {{}, program_.place_buffers(address, weights_, 0), fault_.address()};
    arena_address_ = address;
  }
  return lock;
}

Context::~Context() {
  try {
    wait();
  } catch (const Error&) {  // the device is lost or shut down, so nothing uses the arena any more
  }
}

std::vector<gpu::BoundLaunch> Context::bind(const SymbolValues& symbols) {
  bindings_.symbols = symbols;
  return program_.bind_run(bindings_);
}

const gpu::Executable& Context::graph_for(const SymbolValues& symbols) {
  const auto found =
      std::find_if(graphs_.begin(), graphs_.end(), [&](const auto& g) { return g.first == symbols; });
  if (found != graphs_.end()) {
    graphs_.splice(graphs_.begin(), graphs_, found);
  } else {
    graphs_.emplace_front(symbols, device_.build(bind(symbols)));
    if (graphs_.size() > kMostGraphs) graphs_.pop_back();  // the driver frees it once it has finished
  }
  return graphs_.front().second;
}

void Context::copy_inputs(const Call& call, const gpu::Bindings& bindings) {
  if (poison_) device_.fill(arena_address_, 0xFF, program_.plan.arena_bytes, call.stream);
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const plan::Port& port = program_.plan.inputs[i];
    if (!bindings.lent.contains(port.buffer))
      copy_in(program_, call.inputs[i], port, bindings.buffers[port.buffer], call.stream);
  }
}

void Context::copy_outputs(const Call& call, const gpu::Bindings& bindings) {
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    const plan::Port& port = program_.plan.outputs[i];
    if (!bindings.lent.contains(port.buffer))
      copy_out(program_, call.outputs[i], port, bindings.buffers[port.buffer], call.stream);
  }
}

// A graph saves launches but costs a copy for each tensor, since it bakes in addresses.
bool Context::is_short(const SymbolValues& symbols) const {
  constexpr int kMostLaunches = 3;
  int launches = 0;
  for (const plan::Launch& launch : program_.plan.run) {
    if (is_active(launch, symbols) && ++launches > kMostLaunches) return false;
  }
  return true;
}

void Context::launch_directly(const Call& call) {
  gpu::Bindings bindings = bindings_;
  bindings.symbols = call.symbols;
  lend_tensors(program_, call, bindings);
  copy_inputs(call, bindings);
  for (const plan::Port& port : program_.plan.outputs) {
    if (poison_ && bindings.lent.contains(port.buffer))
      device_.fill(bindings.buffers[port.buffer], 0xFF, bindings.lent.at(port.buffer), call.stream);
  }
  for (const gpu::BoundLaunch& launch : program_.bind_run(bindings)) device_.launch(launch, call.stream);
  copy_outputs(call, bindings);
}

void Context::run(const Call& call) {
  const std::unique_lock lock = enter_arena();
  const bool touches_host = any_on_host(call.inputs) || any_on_host(call.outputs);
  if (device_.is_capturing(call.stream)) {
    // A capture admits neither a graph launch nor a wait for an event from outside it.
    if (touches_host)
      fail(ErrorKind::Input, "a call inside a CUDA graph capture needs all its tensors on the GPU");
    return launch_directly(call);
  }

  // A call that will wait anyway waits first too, so that it is not blamed for an earlier call's fault.
  if (touches_host || fault_.is_set()) report_earlier_faults();
  const gpu::Executable* graph = is_short(call.symbols) ? nullptr : &graph_for(call.symbols);
  arena_->begin_turn(call.stream);
  try {
    if (graph == nullptr) {
      launch_directly(call);
    } else {
      copy_inputs(call, bindings_);
      device_.replay(*graph, call.stream);
      copy_outputs(call, bindings_);
    }
  } catch (const Error&) {
    arena_->end_turn(call.stream);  // what was enqueued still uses the arena
    throw;
  }
  arena_->end_turn(call.stream);
  if (touches_host) {
    arena_->wait();
    fault_.report(program_.plan, ErrorKind::Input, "");
  }
}

// A launch alone would miss the caches and the overlap that it has in a run. So this times ever longer
// beginnings of the run, and takes differences.
std::vector<Timing> Context::profile(const Call& call) {
  constexpr size_t kRepeats = 9;
  const std::unique_lock lock = enter_arena();
  report_earlier_faults();
  const std::vector<gpu::BoundLaunch> launches = bind(call.symbols);
  const auto time_first = [&](size_t count) {
    const gpu::Executable graph = device_.build({launches.begin(), launches.begin() + std::ptrdiff_t(count)});
    std::array<double, kRepeats> seconds{};
    for (double& each : seconds) {
      // The untimed replay keeps the device busy while the host enqueues the timed one.
      copy_inputs(call, bindings_);
      device_.replay(graph, call.stream);
      copy_inputs(call, bindings_);
      each = device_.time(call.stream, [&] { device_.replay(graph, call.stream); });
    }
    std::sort(seconds.begin(), seconds.end());
    return seconds[kRepeats / 2];
  };

  std::vector<Timing> timings;
  double before = time_first(0);
  for (int i = 0; i < std::ssize(program_.plan.run); ++i) {
    if (!is_active(program_.plan.run[i], call.symbols)) continue;
    const double after = time_first(timings.size() + 1);
    timings.push_back({i, after - before});
    before = after;
  }
  fault_.report(program_.plan, ErrorKind::Input, "");
  return timings;
}

void Context::wait() {
  const std::lock_guard lock(arena_->mutex);
  arena_->wait();
}

void Context::synchronize() {
  const std::lock_guard lock(arena_->mutex);
  report_earlier_faults();
}

void Context::report_earlier_faults() {
  arena_->wait();
  fault_.report(program_.plan, ErrorKind::Input, "in an earlier call: ");
}

}  // namespace ingot::runtime
