#include "base/format.h"
#include "gpu/library.h"
#include "runtime/evaluator.h"
#include "runtime/executor.h"
#include "runtime/layout.h"

namespace ingot::runtime {
namespace {

// The evaluator reads dense, aligned memory, which most callers have already.
HostTensor borrow_or_copy(const TensorView& tensor) {
  const bool aligned = reinterpret_cast<uintptr_t>(tensor.data) % size_of(tensor.dtype) == 0;
  if (tensor.data == nullptr || !aligned || !is_dense(tensor)) return to_host_tensor(tensor);
  return {tensor.dtype, tensor.shape, {tensor.data, [](void* /*borrowed*/) {}}};
}

class CpuExecutor final : public Executor {
 public:
  explicit CpuExecutor(const plan::Plan& plan) : plan_(plan) {
    void* make = gpu::load_companion("libingot_cpu.so", "ingot_make_evaluator");
    evaluator_.reset(reinterpret_cast<decltype(&ingot_make_evaluator)>(make)(plan.graph));
  }

  void set_weights(const std::vector<HostTensor>& values, const std::vector<bool>& /*changed*/) override {
    evaluator_->set_weights(values);
  }

  void run(const Call& call) override {
    std::vector<HostTensor> inputs;
    for (const TensorView& input : call.inputs) inputs.push_back(borrow_or_copy(input));
    const std::vector<HostTensor> results = evaluator_->run(inputs, call.symbols);
    for (size_t i = 0; i < call.outputs.size(); ++i) {
      const TensorView& output = call.outputs[i];
      if (i >= results.size() || results[i].shape != output.shape || results[i].dtype != output.dtype) {
        fail(ErrorKind::Internal, "the graph and the plan disagree on output '{}'", plan_.outputs[i].name);
      }
      copy_on_host(view_of(results[i]), output);
    }
  }

 private:
  const plan::Plan& plan_;
  std::unique_ptr<Evaluator> evaluator_;
};

}  // namespace

std::unique_ptr<Executor> make_cpu_executor(const plan::Plan& plan) {
  return std::make_unique<CpuExecutor>(plan);
}

}  // namespace ingot::runtime
