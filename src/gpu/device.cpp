#include "gpu/device.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <list>
#include <mutex>

#include "base/format.h"

namespace ingot::gpu {
namespace {

struct Ticket {
  Resources resources;
  std::atomic<bool> is_unused = false;
};

struct Tickets {
  std::mutex mutex;
  std::list<Ticket> held;
};

// Never destroyed: the driver may call back while the process exits.
Tickets& tickets() {
  static auto* const kTickets = new Tickets;
  return *kTickets;
}

}  // namespace

void mark_unused(void* ticket) { static_cast<Ticket*>(ticket)->is_unused = true; }

void release_unused() {
  std::list<Ticket> unused;  // destroyed after the lock, since freeing device memory waits for the device
  const std::lock_guard lock(tickets().mutex);
  std::list<Ticket>& held = tickets().held;
  for (auto next = held.begin(); next != held.end();) {
    if (const auto ticket = next++; ticket->is_unused) unused.splice(unused.end(), held, ticket);
  }
}

OutOfMemory::OutOfMemory(const std::string& device, int64_t bytes, size_t free, size_t total)
    : OutOfMemory(formatted("cannot allocate {} MiB on {}, which has {} of {} MiB free",
                            (bytes + 0xFFFFF) >> 20, device, free >> 20, total >> 20)) {}

std::vector<double> Device::time(const std::vector<Executable>& executables, Stream stream) {
  std::vector<Event> marks(executables.size() + 1);
  for (Event& mark : marks) mark = create_event(true);
  record(marks[0], stream);
  for (size_t i = 0; i < executables.size(); ++i) {
    replay(executables[i], stream);
    record(marks[i + 1], stream);
  }
  wait_on_host(marks.back());
  std::vector<double> seconds;
  for (size_t i = 0; i < executables.size(); ++i) seconds.push_back(seconds_between(marks[i], marks[i + 1]));
  return seconds;
}

void Device::keep_for_capture(Stream stream, Resources resources) {
  // A caller's allocator gets all its memory back when the model is freed, and may be gone soon after.
  if (allocator_.allocate) return;
  std::unique_lock lock(tickets().mutex);
  Ticket& ticket = tickets().held.emplace_back();
  lock.unlock();
  ticket.resources = std::move(resources);
  watch_capture(stream, &ticket);
}

Memory Device::allocate(int64_t bytes) {
  release_unused();
  if (!allocator_.allocate) return allocate_own(bytes);
  const size_t size = std::max<int64_t>(bytes, 1);
  void* data = allocator_.allocate(size);
  if (data == nullptr) throw OutOfMemory(formatted("the allocator has no {} MiB", (size + 0xFFFFF) >> 20));
  const Memory memory{std::bit_cast<Address>(data),
                      nullptr,
                      {data, [release = allocator_.release, size](void* owned) { release(owned, size); }}};
  if (memory.address % 256 != 0)
    fail(ErrorKind::Device, "the allocator gave the address {:#x}; align it to 256 bytes", memory.address);
  return memory;
}

Drain::~Drain() {
  try {
    if (std::uncaught_exceptions() > 0) device_.synchronize(stream_);
  } catch (const Error&) {  // the device is lost, and runs nothing any more
  }
}

void check_amd_grid(const std::string& kernel, uint32_t blocks, uint32_t threads) {
  if (uint64_t{blocks} * threads > UINT32_MAX) {
    fail(ErrorKind::Input,
         "'{}' needs {} blocks of {} threads, and an AMD GPU launches 2^32 threads; use a smaller input",
         kernel, blocks, threads);
  }
}

}  // namespace ingot::gpu
