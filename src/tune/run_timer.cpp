#include <algorithm>
#include <utility>

#include "base/interrupt.h"
#include "codegen/render/headers.h"
#include "codegen/schedule/schedule.h"
#include "tune/timers.h"

namespace ingot::tune {
namespace {

constexpr double kLeastGain = 0.3e-6;  // seconds; less is noise
constexpr int kRunTrials = 5, kLoneCalls = 16;

// Memory holds noise, and some kernels trust the integers that they read. Those with rivals do not.
bool is_safe_on_noise(const codegen::Variant& variant) {
  const codegen::Footprint& footprint = variant.problem->footprint;
  const auto reads_integers = [](const codegen::Access& access) {
    return !access.is_written && !is_float(access.view.dtype);
  };
  const auto is_trusted = [](const codegen::Content& content) { return !is_float(content.view.dtype); };
  if (footprint.has_users_code && !variant.problem->family.is_tuned) return false;
  return std::ranges::none_of(footprint.accesses, reads_integers) ||
         (variant.candidates.size() > 1 && std::ranges::none_of(variant.contents, is_trusted));
}

using Choices = std::map<std::string, size_t>;  // by key
using BoundRun = std::vector<std::pair<const codegen::Variant*, std::vector<gpu::BoundLaunch>>>;

class RunTimer {
 public:
  RunTimer(gpu::Device& device, const codegen::Program& program, const std::vector<Finalists>& run)
      : device_(device), program_(program) {
    for (const Finalists& finalists : run) {
      if (is_safe_on_noise(*finalists.variant)) run_.push_back(&finalists);
    }
    plan::Plan plan;
    codegen::plan_memory(program, plan);
    constexpr int64_t kErrorWordBytes = 256;
    int64_t end = kErrorWordBytes + plan.arena_bytes + plan.persistent_bytes;
    for (const auto& [storage, offset, bytes] : plan.buffers) {
      const int64_t start =
          kErrorWordBytes + (storage == plan::Storage::Persistent ? plan.arena_bytes : 0) + offset;
      bindings_.buffers.push_back(storage >= plan::Storage::Caller ? std::exchange(end, end + bytes) : start);
    }
    memory_ = Noise(device).buffer(DType::F16, end);
    bindings_.error_word = memory_.address;
    for (gpu::Address& buffer : bindings_.buffers) buffer += memory_.address;
  }

  // The variants that run at these sizes.
  BoundRun bind_at(const SymbolValues& sizes) {
    BoundRun bound;
    for (const Finalists* finalists : run_) {
      if (!finalists->variant->when.holds(sizes) || finalists->kernels[0].launch.grid[0].evaluate(sizes) == 0)
        continue;
      std::vector<gpu::BoundLaunch>& kernels = bound.emplace_back(finalists->variant, 0).second;
      for (const codegen::Rendered& each : finalists->kernels) {
        gpu::Function& function = functions_[each.kernel.source];
        if (!function) function = device_.load(each.kernel, codegen::kernel_headers());
        kernels.push_back(gpu::bind(device_, each.launch, function, sizes, bindings_));
      }
    }
    return bound;
  }

  gpu::Executable build(const BoundRun& bound, Choices choices) {
    std::vector<gpu::BoundLaunch> launches;
    for (const auto& [variant, kernels] : bound) launches.push_back(kernels[choices[variant->key]]);
    // A lone kernel's neighbour is its next call.
    if (launches.size() == 1) launches = std::vector(kLoneCalls, launches[0]);
    for (gpu::BoundLaunch& launch : launches)
      launch.is_dependent = program_.machine.target->has_dependent_launch;
    return device_.build(launches);
  }

  // Interleaved, so that a drifting clock treats all alike.
  std::vector<double> time(const std::vector<gpu::Executable>& runs) {
    std::vector<std::array<double, kRunTrials>> trials(runs.size());
    for (int trial = 0; trial < kRunTrials; ++trial) {
      check_interrupt();
      device_.replay(runs.back(), nullptr);  // keeps the device busy while the host enqueues the timed ones
      const std::vector<double> seconds = device_.time(runs, nullptr);
      for (size_t i = 0; i < runs.size(); ++i) trials[i][trial] = seconds[i];
    }
    return transformed(trials, [&](auto times) {
      std::ranges::sort(times);
      return times[1];  // other work on the GPU can only add time
    });
  }

 private:
  gpu::Device& device_;
  const codegen::Program& program_;
  std::vector<const Finalists*> run_;
  gpu::Memory memory_;
  gpu::Bindings bindings_;
  std::map<std::string, gpu::Function> functions_;  // by source
};

}  // namespace

std::map<std::string, size_t> choose_in_run(gpu::Device& device, const codegen::Program& program,
                                            const std::vector<Finalists>& run,
                                            const std::vector<const codegen::Variant*>& open) {
  RunTimer timer(device, program, run);
  const auto finalists_of = [&](const codegen::Variant* variant) -> const Finalists& {
    return *std::ranges::find(run, variant, &Finalists::variant);
  };
  std::map<SymbolValues, std::vector<const codegen::Variant*>> by_sizes;
  for (const codegen::Variant* variant : open) by_sizes[variant->sample].push_back(variant);
  Choices choices;
  for (const auto& [sizes, variants] : by_sizes) {
    const BoundRun bound = timer.bind_at(sizes);
    // The kernels that are best alone may suit each other so badly that no single change helps.
    if (variants.size() > 1) {
      Choices untimed = choices;
      for (const codegen::Variant* variant : variants) untimed[variant->key] = finalists_of(variant).untimed;
      const std::vector<double> seconds =
          timer.time({timer.build(bound, choices), timer.build(bound, untimed)});
      if (seconds[1] < seconds[0]) choices = untimed;
    }
    // A change may make another worth while, so those before it have a second round.
    for (size_t turn = 0, unchanged = 0; turn < 2 * variants.size() && unchanged < variants.size();
         ++turn, ++unchanged) {
      const codegen::Variant* variant = variants[turn % variants.size()];
      std::vector<gpu::Executable> runs;
      Choices trial = choices;
      for (size_t i = 0; i < finalists_of(variant).kernels.size(); ++i) {
        trial[variant->key] = i;
        runs.push_back(timer.build(bound, trial));
      }
      const std::vector<double> seconds = timer.time(runs);
      const auto best = std::min_element(seconds.begin(), seconds.end());
      size_t& chosen = choices[variant->key];
      if (*best < seconds[chosen] - kLeastGain) chosen = best - seconds.begin(), unchanged = 0;
    }
  }
  return choices;
}

}  // namespace ingot::tune
