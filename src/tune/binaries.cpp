#include "tune/binaries.h"

#include <algorithm>
#include <atomic>

#include "base/interrupt.h"
#include "base/lists.h"
#include "base/parallel.h"
#include "tune/compilers.h"

namespace ingot::tune {
namespace {

void compile_for(const Target& target, plan::Kernel& kernel) {
  (target.vendor == Vendor::Amd ? compile_for_amd : compile_for_nvidia)(kernel, target);
}

}  // namespace

void compile_all(const std::vector<plan::Kernel*>& kernels, const Target& target, const std::string& stage,
                 const Options& options) {
  std::map<std::string, std::vector<plan::Kernel*>> by_source;
  for (plan::Kernel* kernel : kernels) by_source[kernel->source].push_back(kernel);
  auto jobs = transformed(by_source, [](const auto& entry) { return &entry.second; });
  // The longest first, or it may end up running alone.
  std::ranges::stable_sort(jobs, std::greater(), [](const auto* job) { return job->front()->source.size(); });

  const int total = static_cast<int>(jobs.size());
  std::atomic<int> done = 0;
  const auto compile = [&](int64_t i) {
    plan::Kernel& first = *jobs[i]->front();
    compile_for(target, first);
    for (plan::Kernel* kernel : *jobs[i]) {
      if (kernel != &first) *kernel = first;
    }
    ++done;
  };
  // This thread stays out of the kernel compiler, so that it notices an interrupt at once.
  std::future<void> worker = start_worker([&] { parallel_for(total, compile); });
  for (int reported = 0; !has_finished(worker);) {
    if (options.progress && done > reported) options.progress(stage, reported = done, total);
  }
  worker.get();
  if (options.progress && total > 0) options.progress(stage, total, total);
}

std::jthread compile_meanwhile(std::vector<plan::Kernel> kernels, const Target& target) {
  InterruptScope* scope = InterruptScope::current();
  return std::jthread([kernels = std::move(kernels), &target, scope](const std::stop_token& stop) mutable {
    InterruptScope::inherit(scope);
    try {
      parallel_for(std::ssize(kernels), [&](int64_t i) {
        if (!stop.stop_requested()) compile_for(target, kernels[i]);
      });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): compile_all will meet it again
    }
  });
}

}  // namespace ingot::tune
