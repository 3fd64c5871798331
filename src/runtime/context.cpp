#include "runtime/context.h"

#include <algorithm>
#include <bit>

#include "base/format.h"
#include "runtime/transfer.h"

namespace ingot::runtime {
namespace {

bool any_on_host(std::span<const TensorView> tensors) {
  return std::any_of(tensors.begin(), tensors.end(),
                     [](const auto& t) { return t.device == TensorView::kHost; });
}

// This handle means another stream in each thread.
bool is_per_thread(gpu::Stream stream) { return std::bit_cast<uintptr_t>(stream) == 2; }

}  // namespace

Context::Context(const Program& program, gpu::Address weights, bool poison)
    : program_(program),
      device_(*program.device),
      poison_(poison),
      arena_(device_.allocate(program.plan.arena_bytes)),
      fault_(device_),
      bindings_{{}, program.place_buffers(arena_.address, weights, 0), fault_.address()},
      finished_(device_.create_event()) {}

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

void Context::copy_inputs(const Call& call) {
  if (poison_) device_.fill(arena_.address, 0xFF, program_.plan.arena_bytes, call.stream);
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    const plan::Port& port = program_.plan.inputs[i];
    copy_in(program_, call.inputs[i], port, bindings_.buffers[port.buffer], call.stream);
  }
}

void Context::copy_outputs(const Call& call) {
  for (size_t i = 0; i < call.outputs.size(); ++i) {
    const plan::Port& port = program_.plan.outputs[i];
    copy_out(program_, call.outputs[i], port, bindings_.buffers[port.buffer], call.stream);
  }
}

void Context::run(const Call& call) {
  const bool touches_host = any_on_host(call.inputs) || any_on_host(call.outputs);
  if (device_.is_capturing(call.stream)) {
    // A capture admits neither a graph launch nor a wait for an event from outside it.
    if (touches_host)
      fail(ErrorKind::Input, "a call inside a CUDA graph capture needs all its tensors on the GPU");
    copy_inputs(call);
    for (const gpu::BoundLaunch& launch : bind(call.symbols)) device_.launch(launch, call.stream);
    copy_outputs(call);
    return;
  }

  // A call that will wait anyway waits first too, so that it is not blamed for an earlier call's fault.
  if (touches_host || fault_.is_set()) synchronize();
  const gpu::Executable& graph = graph_for(call.symbols);
  if (last_stream_ && (*last_stream_ != call.stream || is_per_thread(call.stream))) {
    device_.wait_on_stream(finished_, call.stream);
  }
  last_stream_ = call.stream;
  try {
    copy_inputs(call);
    device_.replay(graph, call.stream);
    copy_outputs(call);
  } catch (const Error&) {
    device_.record(finished_, call.stream);  // what was enqueued still uses the arena
    throw;
  }
  device_.record(finished_, call.stream);
  if (touches_host) {
    wait();
    fault_.report(program_.plan, ErrorKind::Input, "");
  }
}

// A launch alone would miss the caches and the overlap that it has in a run. So this times ever longer
// beginnings of the run, and takes differences.
std::vector<Timing> Context::profile(const Call& call) {
  constexpr size_t kRepeats = 9;
  synchronize();
  const std::vector<gpu::BoundLaunch> launches = bind(call.symbols);
  const auto time_first = [&](size_t count) {
    const gpu::Executable graph = device_.build({launches.begin(), launches.begin() + std::ptrdiff_t(count)});
    std::array<double, kRepeats> seconds{};
    for (double& each : seconds) {
      // The untimed replay keeps the device busy while the host enqueues the timed one.
      copy_inputs(call);
      device_.replay(graph, call.stream);
      copy_inputs(call);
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
  if (last_stream_) device_.wait_on_host(finished_);
  last_stream_.reset();
}

void Context::synchronize() {
  wait();
  fault_.report(program_.plan, ErrorKind::Input, "in an earlier call: ");
}

}  // namespace ingot::runtime
