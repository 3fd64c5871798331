#include "runtime/context.h"
#include "runtime/executor.h"
#include "runtime/prepare.h"

namespace ingot::runtime {
namespace {

class GpuExecutor final : public Executor {
 public:
  GpuExecutor(const plan::Plan& plan, std::shared_ptr<gpu::Device> device, std::shared_ptr<Arena> arena,
              bool poison)
      : program_(plan, std::move(device)),
        weights_(program_, poison),
        context_(program_, weights_.address(), std::move(arena), poison) {}

  void set_weights(const std::vector<HostTensor>& values, const std::vector<bool>& changed) override {
    context_.wait();
    weights_.update(values, changed);
  }
  void run(const Call& call) override { context_.run(call); }
  void synchronize() override { context_.synchronize(); }
  std::vector<Timing> profile(const Call& call) override { return context_.profile(call); }

 private:
  Program program_;
  PreparedWeights weights_;
  Context context_;
};

}  // namespace

std::unique_ptr<Executor> make_gpu_executor(const plan::Plan& plan, std::shared_ptr<gpu::Device> device,
                                            std::shared_ptr<Arena> arena, bool poison) {
  return std::make_unique<GpuExecutor>(plan, std::move(device), std::move(arena), poison);
}

}  // namespace ingot::runtime
