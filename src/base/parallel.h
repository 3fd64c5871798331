#pragma once

#include <cstdint>
#include <functional>
#include <future>

namespace ingot {

// Calls `body` for each index below `count`, on as many threads as this process has cores.
// The first exception, or an interrupt, stops further calls and is rethrown.
void parallel_for(int64_t count, const std::function<void(int64_t)>& body);
int available_cores();

// Exit waits until it is released. Take the first one after opening the driver, so that this wait comes
// first.
std::shared_ptr<void> delay_exit();

// Short work on a thread of its own, which the result's destructor and the process's exit both wait for. A
// driver shuts down in an exit handler, and may crash under a thread that is still inside it.
template <class Work>
auto start_in_background(Work work) {
  return std::async(std::launch::async, [work = std::move(work), delay = delay_exit()]() mutable {
    const std::shared_ptr<void> until_done = std::move(delay);
    return work();
  });
}

}  // namespace ingot
