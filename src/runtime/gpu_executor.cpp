#include "runtime/executor.h"
#include "runtime/gpu_context.h"

namespace ingot::runtime {
namespace {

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
