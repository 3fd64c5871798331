// Lets a front end stop long work, as Python does on Ctrl-C.
#pragma once

#include <atomic>
#include <chrono>
#include <exception>
#include <future>
#include <thread>

namespace ingot {

// Not an Error, so that nothing takes it for a failure to recover from.
struct Interrupted : std::exception {
  const char* what() const noexcept override { return "interrupted"; }
};

// While one lives, long work on its thread calls `should_stop` every so often, on that thread only.
class InterruptScope {
 public:
  explicit InterruptScope(bool (*should_stop)());
  ~InterruptScope();

  static InterruptScope* current();  // null outside any
  // Makes a worker thread stop with the thread that started it. The worker must end before `scope` does.
  static void inherit(InterruptScope* scope);

  void interrupt() { is_interrupted_ = true; }
  bool is_interrupted() noexcept;  // any thread may ask, and once it is true it stays so

 private:
  bool (*should_stop_)();
  InterruptScope* outer_;
  std::thread::id owner_ = std::this_thread::get_id();
  std::chrono::steady_clock::time_point next_poll_;
  std::atomic<bool> is_interrupted_ = false;
};

constexpr std::chrono::milliseconds kInterruptPeriod{50};

// Throws Interrupted if this thread's scope says so. It is cheap enough for every block of a loop.
void check_interrupt();

// Calls `work` on a new thread, which stops with this one. The result's destructor waits for it.
template <class Work>
std::future<void> start_worker(Work work) {
  return std::async(std::launch::async,
                    [work = std::move(work), scope = InterruptScope::current()]() mutable {
                      InterruptScope::inherit(scope);
                      work();
                    });
}

// Waits up to kInterruptPeriod and checks for an interrupt, which the worker cannot notice by itself.
bool has_finished(const std::future<void>& worker);

}  // namespace ingot
