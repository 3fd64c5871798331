#include "runtime/engine.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "base/format.h"
#include "base/lists.h"
#include "plan/checkpoint.h"
#include "runtime/layout.h"
#include "runtime/weights.h"

namespace ingot::runtime {
namespace {

void check_values(const std::vector<plan::Weight>& declared, const std::vector<HostTensor>& values) {
  if (values.size() != declared.size())
    fail(ErrorKind::Internal, "the plan and the graph have different weights");
  for (size_t i = 0; i < values.size(); ++i) {
    const plan::Weight& weight = declared[i];
    if (values[i].data ? values[i].dtype != weight.dtype || values[i].shape != weight.shape
                       : !weight.swappable) {
      fail(ErrorKind::Weight, "weight '{}' needs a value of type {} and shape {}", weight.names.front(),
           weight.dtype, weight.shape);
    }
  }
}

int64_t mebibytes(int64_t bytes) { return (bytes + 0xFFFFF) >> 20; }

}  // namespace

// What all contexts of a model have in common.
struct Engine::Shared {
  explicit Shared(plan::File file)
      : plan(std::move(file.plan)), signature(plan), weights(file.weights.begin(), file.weights.end()) {
    check_values(plan.weights, file.weights);
  }

  // Takes these values if the device does. Hold `mutex`.
  void adopt(std::vector<WeightValue> values, const std::vector<bool>& changed) {
    if (executor && describe_unset(plan, values).empty()) {
      executor->set_weights(values, changed);
      has_weights = true;
    }
    WeightValue::take_over(values);
    weights = std::move(values);
  }

  void apply(const WeightUpdate& update) {
    std::vector<WeightValue> values = match_weights(plan.weights, weights, update);
    std::vector<bool> changed(values.size());
    for (size_t i = 0; i < values.size(); ++i) {
      changed[i] = values[i].is_set();
      if (!changed[i]) values[i] = weights[i];
    }
    try {
      adopt(values, changed);
    } catch (const gpu::OutOfMemory&) {
      if (std::ranges::none_of(weights, &WeightValue::is_on_device)) throw;
      on_host(weights);  // which frees the memory that an earlier update still holds
      adopt(values, changed);
    }
  }

  const plan::Plan plan;
  const Signature signature;
  std::unique_ptr<Executor> executor;  // null without a device
  std::atomic<bool> has_weights = false;
  std::mutex mutex;  // for `weights`, and for the length of an update. Runs do not take it
  std::vector<WeightValue> weights;
  Downloader downloader;  // for the holder of `mutex`
};

Engine::Engine(plan::File file, Placement placement, bool poison) : placement_(std::move(placement)) {
  plan::validate(file.plan);
  shared_ = std::make_shared<Shared>(std::move(file));
  if (placement_.name.empty()) return;
  const plan::Plan& plan = shared_->plan;
  try {
    shared_->executor =
        placement_.device ? make_gpu_executor(plan, placement_.device, poison) : make_cpu_executor(plan);
    open_context();
    shared_->adopt(shared_->weights, std::vector(plan.weights.size(), true));
  } catch (const gpu::OutOfMemory& error) {
    fail(
        error.kind(),
        "the model needs {} MiB for weights, {} MiB for its arena and {} MiB while it loads: {}; free device "
        "memory, or compile for smaller dimensions",
        mebibytes(plan.persistent_bytes), mebibytes(plan.arena_bytes), mebibytes(plan.scratch_bytes),
        error.what());
  }
}

Engine::Engine(std::shared_ptr<Shared> shared, Placement placement)
    : shared_(std::move(shared)), placement_(std::move(placement)) {
  placement_.arena = nullptr;
  if (shared_->executor) open_context();
}

void Engine::open_context() {
  if (placement_.device && !placement_.arena) placement_.arena = std::make_shared<Arena>(placement_.device);
  context_ = shared_->executor->new_context(placement_.arena);
}

std::shared_ptr<Engine> Engine::new_context() const {
  try {
    return std::shared_ptr<Engine>(new Engine(shared_, placement_));
  } catch (const gpu::OutOfMemory& error) {
    fail(error.kind(), "another context needs {} MiB for its arena: {}; free device memory, or use fewer",
         mebibytes(plan().arena_bytes), error.what());
  }
}

std::shared_ptr<Engine> Engine::load(const std::string& path, const std::string& device, bool poison,
                                     const Allocator& allocator) {
  plan::File file = plan::read_file(path);
  Placement placement = place(file.plan.target, device);
  if (placement.other_gpu) fail(ErrorKind::Device, "cannot load '{}': {}", path, placement.refusal);
  if (placement.device) placement.device->set_allocator(allocator);
  return std::make_shared<Engine>(std::move(file), std::move(placement), poison);
}

std::shared_ptr<Engine> Engine::load_beside(const std::string& path, const Engine& neighbour, bool poison) {
  plan::File file = plan::read_file(path);
  if (file.plan.target != neighbour.plan().target)
    fail(ErrorKind::File, "'{}' is for {}, not for {}", path, file.plan.target, neighbour.plan().target);
  return std::make_shared<Engine>(std::move(file), neighbour.placement_, poison);
}

std::shared_ptr<Engine> Engine::load_without_device(const std::string& path) {
  return std::make_shared<Engine>(plan::read_file(path),
                                  Placement{.refusal = "the model was loaded without a device"});
}

const plan::Plan& Engine::plan() const { return shared_->plan; }

std::vector<std::vector<int64_t>> Engine::output_shapes(std::span<const TensorView> inputs) const {
  const SymbolValues symbols = shared_->signature.solve(inputs);
  return transformed(plan().outputs, [&](const plan::Port& port) { return evaluate(port.shape, symbols); });
}

void Engine::check_devices(std::string_view role, const std::vector<plan::Port>& ports,
                           std::span<const TensorView> tensors) const {
  if (!context_) fail(ErrorKind::Device, "cannot run: {}", placement_.refusal);
  const int own = placement_.device ? placement_.device->description.ordinal : TensorView::kHost;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const TensorView& tensor = tensors[i];
    if (tensor.device != TensorView::kHost && tensor.device != own) {
      fail(ErrorKind::Input, "{} '{}' is on {}:{}, but the model is on {}; move it", role, ports.at(i).name,
           placement_.name.starts_with("hip") ? "hip" : "cuda", tensor.device, placement_.name);
    }
    if (tensor.data == nullptr && count_elements(tensor.shape) != 0) {
      fail(ErrorKind::Input, "{} '{}' has no data", role, ports.at(i).name);
    }
  }
}

SymbolValues Engine::check_inputs(std::span<const TensorView> inputs) const {
  SymbolValues symbols = shared_->signature.solve(inputs);
  check_devices("input", plan().inputs, inputs);
  return symbols;
}

Context& Engine::ready_context() {
  if (!shared_->has_weights) {
    const std::lock_guard lock(shared_->mutex);
    if (!shared_->has_weights) throw Error(ErrorKind::Weight, describe_unset(plan(), shared_->weights));
  }
  return *context_;
}

void Engine::run(std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                 gpu::Stream stream) {
  run({inputs, outputs, check_inputs(inputs), stream});
}

void Engine::run(const Call& call) {
  shared_->signature.check_outputs(call.outputs, call.symbols);
  check_devices("output", plan().outputs, call.outputs);
  ready_context().run(call);
}

void Engine::synchronize() {
  if (context_) context_->synchronize();
}

std::vector<Timing> Engine::profile(std::span<const TensorView> inputs, gpu::Stream stream) {
  const Call call{inputs, {}, check_inputs(inputs), stream};
  return ready_context().profile(call);
}

bool Engine::can_read_in_place(const TensorView& weight) const {
  return placement_.device && weight.device == placement_.device->description.ordinal &&
         weight.data != nullptr && count_elements(weight.shape) != 0 && is_dense(weight);
}

void Engine::set_weights(const Weights& update, const std::map<std::string, TensorView>& on_device,
                         gpu::Stream stream) {
  const std::shared_ptr<gpu::Device>& device = placement_.device;
  WeightUpdate given;
  for (const auto& [name, tensor] : update) given.emplace(name, tensor);
  if (!on_device.empty()) {
    device->synchronize(stream);
    const gpu::OwnStream own = device->create_stream();
    for (const auto& [name, tensor] : on_device) given[name] = WeightValue(tensor, device, own);
  }

  const std::lock_guard lock(shared_->mutex);
  shared_->downloader.stop();
  const auto resume = [&] {
    if (device) shared_->downloader.start(shared_->weights, *device);
  };
  try {
    shared_->apply(given);
  } catch (...) {
    resume();
    throw;
  }
  resume();
}

void Engine::set_weights_from_files(const std::vector<std::string>& paths) {
  set_weights(plan::read_checkpoints(paths));
}

void Engine::save(const std::string& path, bool with_weights) const {
  std::unique_lock lock(shared_->mutex);
  shared_->downloader.stop();
  std::vector<HostTensor> values = on_host(shared_->weights);
  lock.unlock();
  for (size_t i = 0; i < values.size(); ++i) {
    if (!with_weights && plan().weights[i].swappable) values[i] = {};
  }
  plan::write_file(path, plan(), values);
}

}  // namespace ingot::runtime
