#include "base/parallel.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <vector>

#include "base/interrupt.h"

namespace ingot {
namespace {

std::atomic<int> exit_delays = 0;

void wait_for_exit_delays() {
  for (int count = exit_delays; count > 0; count = exit_delays) exit_delays.wait(count);
}

}  // namespace

std::shared_ptr<void> delay_exit() {
  static std::once_flag once;
  std::call_once(once, [] {
    std::atexit(wait_for_exit_delays);
    pthread_atfork(wait_for_exit_delays, nullptr, nullptr);  // a child would wait for threads that it lacks
  });
  ++exit_delays;
  return {nullptr, [](void*) { --exit_delays, exit_delays.notify_all(); }};
}

int available_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

void parallel_for(int64_t count, const std::function<void(int64_t)>& body) {
  std::atomic<int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto work = [&] {
    try {
      for (int64_t i = next++; i < count && !failed; i = next++) check_interrupt(), body(i);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  std::vector<std::future<void>> workers;
  for (int64_t i = std::min<int64_t>(count, available_cores()); i > 1; --i)
    workers.push_back(start_worker(work));
  work();
  for (const std::future<void>& worker : workers) {
    while (!has_finished(worker)) {
    }
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace ingot
