#include <cstdlib>
#include <mutex>

#include "base/format.h"
#include "base/lists.h"
#include "base/paths.h"
#include "runtime/evaluator.h"
#include "runtime/executor.h"
#include "runtime/layout.h"
#include "runtime/signature.h"
#include "runtime/state.h"
#include "runtime/weights.h"

namespace ingot::runtime {
namespace {

// The evaluator reads dense, aligned memory, which most callers have already.
HostTensor borrow_or_copy(const TensorView& tensor) {
  const bool aligned = reinterpret_cast<uintptr_t>(tensor.data) % size_of(tensor.dtype) == 0;
  if (tensor.data == nullptr || !aligned || !is_dense(tensor)) return to_host_tensor(tensor);
  return {tensor.dtype, tensor.shape, {tensor.data, [](void* /*borrowed*/) {}}};
}

// Each set of weights has evaluators of its own, which live as long as a run uses them.
struct Evaluators {
  explicit Evaluators(std::span<const plan::Plan> plans) {
    for (const plan::Plan& plan : plans) by_entry.push_back(load_evaluator(plan.graph));
  }

  std::vector<std::unique_ptr<Evaluator>> by_entry;
  std::vector<HostTensor> weights;
};

class CpuExecutor final : public Executor {
 public:
  explicit CpuExecutor(std::span<const plan::Plan> of)
      : plans(of), unused_(std::make_shared<Evaluators>(of)) {}

  void set_weights(const std::vector<WeightValue>& values, const std::vector<bool>& /*changed*/) override {
    std::shared_ptr<Evaluators> next = unused_ ? std::move(unused_) : std::make_shared<Evaluators>(plans);
    next->weights = on_host(values);
    for (const auto& evaluator : next->by_entry) {
      evaluator->set_weights(next->weights);
      if (current()) evaluator->prepare();  // a fault must not cost the weights that work
    }
    const std::lock_guard lock(mutex_);
    current_.swap(next);
  }

  std::unique_ptr<Context> new_context(std::shared_ptr<Arena> /*arena*/) override;

  std::shared_ptr<Evaluators> current() {
    const std::lock_guard lock(mutex_);
    return current_;
  }

  const std::span<const plan::Plan> plans;

 private:
  std::shared_ptr<Evaluators> unused_;  // made at load, so that a bad graph is refused then
  std::mutex mutex_;
  std::shared_ptr<Evaluators> current_;
};

// The engine has calls take turns where there is state.
class CpuContext final : public Context {
 public:
  explicit CpuContext(CpuExecutor& executor) : executor_(executor) {}

  void run(const Call& call) override {
    const plan::Plan& plan = executor_.plans[call.entry];
    std::vector<HostTensor> inputs = transformed(call.inputs, borrow_or_copy);
    for (const plan::State& state : plan.states) {
      HostTensor& value = states_[state.name];
      if (!value.data) value = zeros(state.dtype, evaluate(state.shape, call.symbols));
      inputs.push_back(value);
    }
    const std::vector<HostTensor> results =
        executor_.current()->by_entry[call.entry]->run(inputs, call.symbols);
    for (size_t i = 0; i < call.outputs.size(); ++i) {
      const TensorView& output = call.outputs[i];
      if (i >= results.size() || results[i].shape != output.shape || results[i].dtype != output.dtype)
        fail(ErrorKind::Internal, "the graph and the plan disagree on output '{}'", plan.outputs[i].name);
      copy_on_host(view_of(results[i]), output);
    }
  }

  void reset(const SymbolValues& /*settled*/, gpu::Stream /*stream*/) override {
    states_.clear();
    const std::shared_ptr<Evaluators> current = executor_.current();
    for (const auto& [state, offset] : states_of(executor_.plans)) {
      if (state->first >= 0) states_[state->name] = to_host_tensor(view_of(current->weights[state->first]));
    }
  }

 private:
  // The pages of a cache that no token reaches are never touched.
  static HostTensor zeros(DType dtype, const std::vector<int64_t>& shape) {
    HostTensor tensor{dtype, shape};
    tensor.data = {std::calloc(std::max<int64_t>(tensor.bytes(), 1), 1), std::free};
    if (!tensor.data) throw std::bad_alloc();
    return tensor;
  }

  CpuExecutor& executor_;
  std::map<std::string, HostTensor> states_;
};

std::unique_ptr<Context> CpuExecutor::new_context(std::shared_ptr<Arena> /*arena*/) {
  return std::make_unique<CpuContext>(*this);
}

}  // namespace

std::unique_ptr<Evaluator> load_evaluator(const std::string& serialized_graph) {
  void* make = load_companion("libingot_cpu.so", "ingot_make_evaluator");
  return std::unique_ptr<Evaluator>(
      reinterpret_cast<decltype(&ingot_make_evaluator)>(make)(serialized_graph));
}

std::unique_ptr<Executor> make_cpu_executor(std::span<const plan::Plan> plans) {
  return std::make_unique<CpuExecutor>(plans);
}

}  // namespace ingot::runtime
