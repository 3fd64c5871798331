#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gpu/tensor_map.h"
#include "ingot/allocator.h"
#include "ingot/error.h"
#include "plan/plan.h"

namespace ingot::gpu {

using Address = uint64_t;
using Stream = void*;  // the driver's handle; null is its default stream

// Driver objects. Each is released with its last reference.
struct Memory {
  Address address = 0;
  void* host = nullptr;  // set where the host can address it too
  std::shared_ptr<void> owner;
};
using Function = std::shared_ptr<void>;
using Executable = std::shared_ptr<void>;
using Event = std::shared_ptr<void>;
using OwnStream = std::shared_ptr<void>;
using Resources = std::vector<std::shared_ptr<void>>;

// Rounded up to the alignment of an allocation.
inline int64_t aligned_bytes(int64_t bytes) { return (bytes + 255) / 256 * 256; }

struct OutOfMemory : Error {
  explicit OutOfMemory(const std::string& message) : Error(ErrorKind::Device, message) {}
  OutOfMemory(const std::string& device, int64_t bytes, size_t free, size_t total);
};

struct Extent {
  Address address = 0;
  int64_t bytes = 0;
  bool writable = false;
  bool settled = false;  // no kernel in flight writes it, so a dependent launch may read it before it waits
};

// A plan::Launch with every size and address known.
struct BoundLaunch {
  Function function;
  std::array<uint32_t, 3> grid{1, 1, 1};
  std::vector<std::byte> arguments;
  bool is_dependent = false;  // it may overlap the launch before it on its stream, and waits by itself
  // All that it may touch, for the emulator to enforce. Empty allows any allocation.
  std::vector<Extent> extents;
  // In a graph: the earlier launches that it must follow, by position. By default the one before it.
  std::optional<std::vector<int>> after;
  const char* label = nullptr;  // for profilers
};

struct Description {
  std::string device;  // "cuda:0"
  std::string name;    // "NVIDIA H100 80GB HBM3"
  std::string target;  // "sm_90"
  int64_t memory_bytes = 0;
  int multiprocessors = 0;
  int ordinal = 0;  // the TensorView::device of tensors that kernels can address: for the emulator, the host
};

class Device {
 public:
  struct Traits {
    bool builds_on_any_thread = false;  // whatever other threads do with the device meanwhile
    bool is_emulated = false;  // it enforces BoundLaunch::extents, and compiles a graph's kernels at once
  };

  Device(Description of, Traits own) : description(std::move(of)), traits(own) {}
  virtual ~Device() = default;

  const Description description;
  const Traits traits;

  // Release it only once the device has finished with it: the caller's allocator may hand it out at once.
  Memory allocate(int64_t bytes);
  void set_allocator(Allocator allocator) { allocator_ = std::move(allocator); }  // before any allocation
  virtual Memory allocate_mapped(int64_t bytes) = 0;  // host memory that kernels can address
  virtual void upload(Address to, const void* from, int64_t bytes, Stream stream) = 0;
  virtual void download(void* to, Address from, int64_t bytes, Stream stream) = 0;  // waits for the stream
  virtual void copy(Address to, Address from, int64_t bytes, Stream stream) = 0;
  virtual void fill(Address to, uint8_t byte, int64_t bytes, Stream stream) = 0;

  virtual Function load(const plan::Kernel& kernel, const std::map<std::string, std::string>& headers) = 0;
  virtual EncodedMap encode(const TensorMapShape& shape) = 0;
  // Makes the many calls in `work` cheaper: the thread enters the device's context once for them all.
  virtual void batch(const std::function<void()>& work) { work(); }
  virtual void launch(const BoundLaunch& launch, Stream stream) = 0;
  // Replaying has the effect of launching them in order, though those that need not follow each other may
  // overlap.
  virtual Executable build(const std::vector<BoundLaunch>& launches) = 0;
  // Gives one of those launches new arguments. Replays that are already enqueued keep the old, which HIP does
  // not promise, so it is for NVIDIA's GPUs only.
  virtual void update(const Executable& executable, size_t position, const BoundLaunch& launch) = 0;
  virtual void replay(const Executable& executable, Stream stream) = 0;
  virtual void synchronize(Stream stream) = 0;
  virtual bool is_capturing(Stream stream) = 0;  // into a graph of the caller's
  // Keeps `resources` for as long as the graph that the stream is captured into, or any copy of it, exists.
  void keep_for_capture(Stream stream, Resources resources);

  virtual OwnStream create_stream() = 0;  // it does not wait for the default stream
  virtual Event create_event(bool is_timed = false) = 0;
  virtual void record(const Event& event, Stream stream) = 0;
  virtual void wait_on_stream(const Event& event, Stream stream) = 0;
  virtual void wait_on_host(const Event& event) = 0;

  // Replays them in order, waits, and gives the seconds that the device spent on each.
  std::vector<double> time(const std::vector<Executable>& executables, Stream stream);

 private:
  virtual Memory allocate_own(int64_t bytes) = 0;
  // Has `mark_unused` called with the ticket when that graph is gone, if the driver can tell.
  virtual void watch_capture(Stream /*stream*/, void* /*ticket*/) {}
  virtual double seconds_between(const Event& start, const Event& end) = 0;

  Allocator allocator_;
};

// For a driver's callback, which may neither call the driver nor block: it only sets a flag.
void mark_unused(void* ticket);
// Releases what `keep_for_capture` has kept for the tickets that are marked. The rest stays until the process
// ends.
void release_unused();

// Waits for a stream when an exception leaves the scope, so that memory declared before it outlives its use.
class Drain {
 public:
  Drain(Device& device, Stream stream) : device_(device), stream_(stream) {}
  ~Drain();
  Drain(const Drain&) = delete;
  Drain& operator=(const Drain&) = delete;

 private:
  Device& device_;
  Stream stream_;
};

// AMD counts a grid in threads, in 32 bits.
void check_amd_grid(const std::string& kernel, uint32_t blocks, uint32_t threads);

}  // namespace ingot::gpu
