#include <mutex>

#include "base/format.h"
#include "base/lists.h"
#include "base/paths.h"
#include "runtime/evaluator.h"
#include "runtime/executor.h"
#include "runtime/layout.h"
#include "runtime/weights.h"

namespace ingot::runtime {
namespace {

// The evaluator reads dense, aligned memory, which most callers have already.
HostTensor borrow_or_copy(const TensorView& tensor) {
  const bool aligned = reinterpret_cast<uintptr_t>(tensor.data) % size_of(tensor.dtype) == 0;
  if (tensor.data == nullptr || !aligned || !is_dense(tensor)) return to_host_tensor(tensor);
  return {tensor.dtype, tensor.shape, {tensor.data, [](void* /*borrowed*/) {}}};
}

// Each set of weights has an evaluator of its own, which lives as long as a run uses it.
class CpuExecutor final : public Executor {
 public:
  explicit CpuExecutor(const plan::Plan& plan) : plan_(plan), unused_(make_evaluator()) {}

  void set_weights(const std::vector<WeightValue>& values, const std::vector<bool>& /*changed*/) override {
    std::shared_ptr<Evaluator> next = unused_ ? std::move(unused_) : make_evaluator();
    next->set_weights(on_host(values));
    if (current()) next->prepare();  // a fault must not cost the weights that work
    const std::lock_guard lock(mutex_);
    current_.swap(next);
  }

  std::unique_ptr<Context> new_context(std::shared_ptr<Arena> /*arena*/) override {
    struct CpuContext final : Context {
      explicit CpuContext(CpuExecutor& owner) : executor(owner) {}
      void run(const Call& call) override { executor.run(call); }
      CpuExecutor& executor;
    };
    return std::make_unique<CpuContext>(*this);
  }

 private:
  std::shared_ptr<Evaluator> make_evaluator() const {
    void* make = load_companion("libingot_cpu.so", "ingot_make_evaluator");
    return std::shared_ptr<Evaluator>(reinterpret_cast<decltype(&ingot_make_evaluator)>(make)(plan_.graph));
  }

  std::shared_ptr<Evaluator> current() {
    const std::lock_guard lock(mutex_);
    return current_;
  }

  void run(const Call& call) {
    const std::vector<HostTensor> results =
        current()->run(transformed(call.inputs, borrow_or_copy), call.symbols);
    for (size_t i = 0; i < call.outputs.size(); ++i) {
      const TensorView& output = call.outputs[i];
      if (i >= results.size() || results[i].shape != output.shape || results[i].dtype != output.dtype) {
        fail(ErrorKind::Internal, "the graph and the plan disagree on output '{}'", plan_.outputs[i].name);
      }
      copy_on_host(view_of(results[i]), output);
    }
  }

  const plan::Plan& plan_;
  std::shared_ptr<Evaluator> unused_;  // made at load, so that a bad graph is refused then
  std::mutex mutex_;
  std::shared_ptr<Evaluator> current_;
};

}  // namespace

std::unique_ptr<Executor> make_cpu_executor(const plan::Plan& plan) {
  return std::make_unique<CpuExecutor>(plan);
}

}  // namespace ingot::runtime
