#pragma once

#include <mutex>

#include "ingot/allocator.h"
#include "ingot/generation.h"
#include "plan/file.h"
#include "runtime/executor.h"
#include "runtime/placement.h"
#include "runtime/signature.h"

namespace ingot::runtime {

// A model's plans, weights and device, with one context and one of its entry points: what the C, C++ and
// Python models all wrap. Any thread may call it.
class Engine {
 public:
  // `poison` is for tests: it fills device memory with NaN before each use.
  Engine(plan::File file, Placement placement, bool poison = false);
  // Unlike a compile, it refuses a machine whose GPUs are all of another kind.
  static std::shared_ptr<Engine> load(const std::string& path, const std::string& device, bool poison = false,
                                      const Allocator& allocator = {});
  // On the device of `neighbour`, and in its arena, which grows as needed.
  static std::shared_ptr<Engine> load_beside(const std::string& path, const Engine& neighbour, bool poison);
  static std::shared_ptr<Engine> load_without_device(const std::string& path);  // to inspect

  // Another engine on the same kernels and weights, with an arena and state of its own.
  std::shared_ptr<Engine> new_context() const;
  std::shared_ptr<Engine> entry(std::string_view name) const;  // in the same context

  const std::vector<plan::Plan>& plans() const;
  const plan::Plan& plan() const { return plans()[entry_]; }
  std::optional<size_t> find_entry(std::string_view name) const;
  size_t entry_named(std::string_view name) const;
  const Placement& placement() const { return placement_; }

  std::vector<std::vector<int64_t>> output_shapes(std::span<const TensorView> inputs) const;
  // It returns before the device has finished, unless a tensor is on the host.
  void run(std::span<const TensorView> inputs, std::span<const TensorView> outputs, gpu::Stream stream) {
    run(entry_, inputs, outputs, stream);
  }
  void run(size_t entry, std::span<const TensorView> inputs, std::span<const TensorView> outputs,
           gpu::Stream stream);
  // The same in steps, for a caller that allocates the outputs once the inputs have passed their checks.
  SymbolValues check_inputs(std::span<const TensorView> inputs) const { return check_inputs(entry_, inputs); }
  SymbolValues check_inputs(size_t entry, std::span<const TensorView> inputs) const;
  void run(Call call) { call.entry = entry_, run_entry(call); }
  void synchronize();
  void raise_faults();  // as `synchronize`, but only if a kernel has reported one by now
  void reset(gpu::Stream stream);

  GenerationOptions generation_options() const;  // as the file has them
  HostTensor generate(const Prompt& prompt, const GenerationOptions& options, const TokenCallback& callback,
                      gpu::Stream stream);

  std::vector<Timing> profile(std::span<const TensorView> inputs, gpu::Stream stream);

  // For every context. It keeps the tensors, which must not change afterwards. If it fails, the model is as
  // it was. It reads the tensors `on_device`, for which `can_read_in_place` holds, after the work that is on
  // `stream`, and has finished with them when it returns.
  void set_weights(const Weights& update, const std::map<std::string, TensorView>& on_device = {},
                   gpu::Stream stream = nullptr);
  bool can_read_in_place(const TensorView& weight) const;
  void set_weights_from_files(const std::vector<std::string>& paths);  // as in plan::read_checkpoints
  void save(const std::string& path, bool with_weights) const;

 private:
  struct Shared;
  struct Session;

  Engine(const Engine&) = default;
  void open_context();
  void check_devices(std::string_view role, const std::vector<plan::Port>& ports,
                     std::span<const TensorView> tensors) const;
  SymbolValues solve(size_t entry, std::span<const TensorView> inputs) const;
  Context& ready_context();
  std::unique_lock<std::recursive_mutex> take_state(const Call& call);
  void run_entry(const Call& call);

  std::shared_ptr<Shared> shared_;
  Placement placement_;
  std::shared_ptr<Session> session_;
  size_t entry_ = 0;
};

}  // namespace ingot::runtime
