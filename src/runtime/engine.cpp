#include "runtime/engine.h"

#include <algorithm>
#include <atomic>
#include <mutex>

#include "base/format.h"
#include "base/lists.h"
#include "plan/checkpoint.h"
#include "runtime/generator.h"
#include "runtime/layout.h"
#include "runtime/state.h"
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
      : plans(std::move(file.plans)),
        signatures(plans.begin(), plans.end()),
        weights(file.weights.begin(), file.weights.end()) {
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
    std::vector<WeightValue> values = match_weights(plan, weights, update);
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

  const std::vector<plan::Plan> plans;
  const plan::Plan& plan = plans[0];  // which has the weights
  const std::vector<Signature> signatures;
  const bool has_state = !states_of(plans).empty();
  std::unique_ptr<Executor> executor;  // null without a device
  std::atomic<bool> has_weights = false;
  std::mutex mutex;  // for `weights`, and for the length of an update. Runs do not take it
  std::vector<WeightValue> weights;
  Downloader downloader;  // for the holder of `mutex`
};

// What the entry points of one context have in common.
struct Engine::Session {
  std::unique_ptr<Generator> generator;  // first, so that the context has finished with it when it goes
  std::unique_ptr<Context> context;      // null without a device
  StateSizes sizes;
  std::recursive_mutex turn;  // where there is state: for a run, a reset or a whole generation
  bool has_started = false, is_in_callback = false;

  std::unique_lock<std::recursive_mutex> take_turn() {
    std::unique_lock lock(turn);
    if (is_in_callback)
      fail(ErrorKind::Input,
           "this context is generating already; in a callback, use another from new_context");
    return lock;
  }
};

Engine::Engine(plan::File file, Placement placement, bool poison)
    : placement_(std::move(placement)), session_(std::make_shared<Session>()) {
  plan::validate(file.plans);
  shared_ = std::make_shared<Shared>(std::move(file));
  if (placement_.name.empty()) return;
  const plan::Plan& plan = shared_->plan;
  try {
    shared_->executor = placement_.device ? make_gpu_executor(plans(), placement_.device, poison)
                                          : make_cpu_executor(plans());
    open_context();
    shared_->adopt(shared_->weights, std::vector(plan.weights.size(), true));
  } catch (const gpu::OutOfMemory& error) {
    fail(error.kind(),
         "the model needs {} MiB for weights, {} MiB for its arena{} and {} MiB while it loads: {}; free "
         "device "
         "memory, or compile for smaller dimensions",
         mebibytes(plan.persistent_bytes), mebibytes(plan.arena_bytes + plan.state_bytes),
         shared_->has_state ? " and state," : "", mebibytes(plan.scratch_bytes), error.what());
  }
}

void Engine::open_context() {
  if (placement_.device && !placement_.arena) placement_.arena = std::make_shared<Arena>(placement_.device);
  session_->context = shared_->executor->new_context(placement_.arena);
}

std::shared_ptr<Engine> Engine::new_context() const {
  std::shared_ptr<Engine> other(new Engine(*this));
  other->placement_.arena = nullptr, other->session_ = std::make_shared<Session>();
  try {
    if (shared_->executor) other->open_context();
  } catch (const gpu::OutOfMemory& error) {
    fail(error.kind(), "another context needs {} MiB for its arena{}: {}; free device memory, or use fewer",
         mebibytes(plan().arena_bytes + plan().state_bytes), shared_->has_state ? " and state" : "",
         error.what());
  }
  return other;
}

std::shared_ptr<Engine> Engine::entry(std::string_view name) const {
  std::shared_ptr<Engine> other(new Engine(*this));
  other->entry_ = entry_named(name);
  return other;
}

std::optional<size_t> Engine::find_entry(std::string_view name) const {
  const size_t index = std::ranges::find(plans(), name, &plan::Plan::entry) - plans().begin();
  return index < plans().size() ? std::optional(index) : std::nullopt;
}

size_t Engine::entry_named(std::string_view name) const {
  if (const std::optional<size_t> index = find_entry(name)) return *index;
  fail(ErrorKind::Input, "the model has no entry point '{}'; it has {}", name,
       join(transformed(plans(), std::mem_fn(&plan::Plan::entry)), ", "));
}

std::shared_ptr<Engine> Engine::load(const std::string& path, const std::string& device, bool poison,
                                     const Allocator& allocator) {
  plan::File file = plan::read_file(path);
  Placement placement = place(file.plans[0].target, device);
  if (placement.other_gpu) fail(ErrorKind::Device, "cannot load '{}': {}", path, placement.refusal);
  if (placement.device) placement.device->set_allocator(allocator);
  return std::make_shared<Engine>(std::move(file), std::move(placement), poison);
}

std::shared_ptr<Engine> Engine::load_beside(const std::string& path, const Engine& neighbour, bool poison) {
  plan::File file = plan::read_file(path);
  if (file.plans[0].target != neighbour.plan().target)
    fail(ErrorKind::File, "'{}' is for {}, not for {}", path, file.plans[0].target, neighbour.plan().target);
  return std::make_shared<Engine>(std::move(file), neighbour.placement_, poison);
}

std::shared_ptr<Engine> Engine::load_without_device(const std::string& path) {
  return std::make_shared<Engine>(plan::read_file(path),
                                  Placement{.refusal = "the model was loaded without a device"});
}

const std::vector<plan::Plan>& Engine::plans() const { return shared_->plans; }

SymbolValues Engine::solve(size_t entry, std::span<const TensorView> inputs) const {
  const Signature& signature = shared_->signatures[entry];
  return signature.solve(inputs, session_->sizes.look_up(signature.left_to_state, plans()[entry].entry));
}

std::vector<std::vector<int64_t>> Engine::output_shapes(std::span<const TensorView> inputs) const {
  const SymbolValues symbols = solve(entry_, inputs);
  return transformed(plan().outputs, [&](const plan::Port& port) { return evaluate(port.shape, symbols); });
}

void Engine::check_devices(std::string_view role, const std::vector<plan::Port>& ports,
                           std::span<const TensorView> tensors) const {
  if (!session_->context) fail(ErrorKind::Device, "cannot run: {}", placement_.refusal);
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

SymbolValues Engine::check_inputs(size_t entry, std::span<const TensorView> inputs) const {
  SymbolValues symbols = solve(entry, inputs);
  check_devices("input", plans()[entry].inputs, inputs);
  return symbols;
}

Context& Engine::ready_context() {
  check_devices("", {}, {});
  if (!shared_->has_weights) {
    const std::lock_guard lock(shared_->mutex);
    if (!shared_->has_weights)
      throw Error(ErrorKind::Weight, describe_unset(shared_->plan, shared_->weights));
  }
  return *session_->context;
}

std::unique_lock<std::recursive_mutex> Engine::take_state(const Call& call) {
  if (!shared_->has_state) return {};
  std::unique_lock lock = session_->take_turn();
  if (!session_->has_started) ready_context().start();
  session_->has_started = true;
  session_->sizes.settle(shared_->signatures[call.entry].of_state, call.symbols);
  return lock;
}

void Engine::run(size_t entry, std::span<const TensorView> inputs, std::span<const TensorView> outputs,
                 gpu::Stream stream) {
  run_entry({inputs, outputs, check_inputs(entry, inputs), stream, entry});
}

void Engine::run_entry(const Call& call) {
  shared_->signatures[call.entry].check_outputs(call.outputs, call.symbols);
  check_devices("output", plans()[call.entry].outputs, call.outputs);
  const std::unique_lock lock = take_state(call);
  ready_context().run(call);
}

void Engine::synchronize() {
  if (session_->context) session_->context->synchronize();
}

void Engine::raise_faults() {
  if (ready_context().has_fault()) synchronize();
}

void Engine::reset(gpu::Stream stream) {
  const std::unique_lock lock = session_->take_turn();
  if (session_->has_started) ready_context().reset(session_->sizes.release(), stream);
}

GenerationOptions Engine::generation_options() const {
  const auto found = shared_->plan.metadata.find("generation");
  if (found == shared_->plan.metadata.end()) {
    fail(ErrorKind::Input,
         "the model does not generate; compile a model that does with ingot.transformers.compile, or by its "
         "name "
         "with `ingot compile`");
  }
  return parse_generation_options(found->second);
}

HostTensor Engine::generate(const Prompt& prompt, const GenerationOptions& options,
                            const TokenCallback& callback, gpu::Stream stream) {
  const std::unique_lock lock = session_->take_turn();
  if (!session_->generator) {
    generation_options(), ready_context();  // which refuse a model that cannot
    session_->generator = std::make_unique<Generator>(*this);
  }
  const TokenCallback guarded = [&](std::span<const int64_t> tokens) {
    const std::shared_ptr<void> ending(nullptr, [this](void* /*none*/) { session_->is_in_callback = false; });
    session_->is_in_callback = true;
    return !callback || callback(tokens);
  };
  return session_->generator->generate(*this, prompt, options, guarded, stream);
}

// It repeats the launches, so what they leave in the state means nothing.
std::vector<Timing> Engine::profile(std::span<const TensorView> inputs, gpu::Stream stream) {
  const Call call{inputs, {}, check_inputs(inputs), stream, entry_};
  const std::unique_lock lock = take_state(call);
  std::vector<Timing> timings = ready_context().profile(call);
  reset(stream);
  return timings;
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
    if (!with_weights && shared_->plan.weights[i].swappable) values[i] = {};
  }
  plan::write_file(path, plans(), values);
}

}  // namespace ingot::runtime
