// An H100, MI250X or MI300X on the CPU. Its memory is the host's, and each call has finished when it returns.
#include <bit>
#include <chrono>
#include <cstring>
#include <mutex>
#include <new>
#include <set>

#include "base/interrupt.h"
#include "base/lists.h"
#include "base/parallel.h"
#include "gpu/gpus.h"
#include "gpu/tensor_map.h"
#include "ingot/view.h"
#include "memory.h"
#include "module.h"

namespace ingot::emulator {
namespace {

using gpu::Address;
using gpu::Stream;
using Clock = std::chrono::steady_clock;

// The host compiler is slow, so a kernel meets it only once it is about to run.
struct Function {
  plan::Kernel kernel;
  std::filesystem::path headers;
  std::mutex mutex;
  Module module;

  void compile() {
    const std::lock_guard lock(mutex);
    if (!module.library) module = compile_module(kernel, headers);
  }
};

Function& function_of(const gpu::BoundLaunch& launch) {
  return *static_cast<Function*>(launch.function.get());
}
void* pointer(Address address) { return std::bit_cast<void*>(address); }

void check_launch(const Function& function, const gpu::BoundLaunch& launch) {
  const plan::Kernel& kernel = function.kernel;
  const auto [x, y, z] = launch.grid;
  if (x == 0 || x > INT32_MAX || x % kernel.cluster != 0 || y == 0 || y > 65535 || z == 0 || z > 65535) {
    fault("the grid {} x {} x {} is invalid for clusters of {}", x, y, z, kernel.cluster);
  }
  if (kernel.threads > function.module.max_threads) {
    fault("it is launched with {} threads, but declared for {}", kernel.threads, function.module.max_threads);
  }
  if (launch.arguments.size() != function.module.parameter_bytes) {
    fault("it is given {} bytes of arguments, but its parameter has {}", launch.arguments.size(),
          function.module.parameter_bytes);
  }
}

class Emulator final : public gpu::Device, public std::enable_shared_from_this<Emulator> {
 public:
  explicit Emulator(const Target& played)
      : Device({"emulator", formatted("emulated {}", played.card.name), std::string(played.name), 0,
                played.card.multiprocessors, TensorView::kHost},
               {.is_emulated = true}),
        played_(played) {}

  gpu::Memory allocate_own(int64_t bytes) override {
    constexpr std::align_val_t kAlignment{256};
    void* data = ::operator new(bytes, kAlignment, std::nothrow);
    if (data == nullptr)
      throw gpu::OutOfMemory(formatted("cannot allocate {} MiB on the emulator", bytes >> 20));
    std::memset(data, 0xFF, bytes);
    const auto address = std::bit_cast<Address>(data);
    const auto release = [self = shared_from_this(), address](void* released) {
      const std::lock_guard lock(self->mutex_);
      self->allocations_.erase(address);
      ::operator delete(released, kAlignment);
    };
    const std::lock_guard lock(mutex_);
    allocations_[address] = bytes;
    return {address, data, {data, release}};
  }
  gpu::Memory allocate_mapped(int64_t bytes) override { return allocate_own(bytes); }

  void upload(Address to, const void* from, int64_t bytes, Stream stream) override {
    copy(to, std::bit_cast<Address>(from), bytes, stream);
  }
  void download(void* to, Address from, int64_t bytes, Stream stream) override {
    copy(std::bit_cast<Address>(to), from, bytes, stream);
  }
  void copy(Address to, Address from, int64_t bytes, Stream /*stream*/) override {
    if (bytes != 0) std::memmove(pointer(to), pointer(from), bytes);
  }
  void fill(Address to, uint8_t byte, int64_t bytes, Stream /*stream*/) override {
    if (bytes != 0) std::memset(pointer(to), byte, bytes);
  }

  gpu::Function load(const plan::Kernel& kernel, const std::map<std::string, std::string>& headers) override {
    const int most_shared = played_.shared_bytes, most_blocks = played_.largest_cluster;
    if (kernel.shared_bytes > most_shared || kernel.threads < 1 || kernel.threads > 1024 ||
        kernel.cluster < 1 || kernel.cluster > most_blocks) {
      fault(
          "kernel '{}' needs {} bytes of shared memory, {} threads and clusters of {}; an {} allows {}, 1024 "
          "and {}",
          kernel.name, kernel.shared_bytes, kernel.threads, kernel.cluster, played_.card.name, most_shared,
          most_blocks);
    }
    auto function = std::make_shared<Function>();
    function->kernel = kernel;
    function->headers = install_headers(headers);
    return function;
  }

  gpu::EncodedMap encode(const gpu::TensorMapShape& shape) override {
    gpu::EncodedMap encoded{};
    static_assert(sizeof(shape) <= sizeof(encoded));
    std::memcpy(encoded.data(), &shape, sizeof(shape));
    return encoded;
  }

  void launch(const gpu::BoundLaunch& launch, Stream /*stream*/) override {
    Function& function = function_of(launch);
    check_interrupt();
    function.compile();
    const plan::Kernel& kernel = function.kernel;
    const std::vector<gpu::Extent> extents = launch.extents.empty() ? all_memory() : launch.extents;
    try {
      check_launch(function, launch);
      if (amd_ != nullptr) gpu::check_amd_grid(kernel.name, launch.grid[0], kernel.threads);
      // Kernels cannot see z, so it repeats the grid.
      for (uint32_t z = 0; z < launch.grid[2]; ++z) {
        run_grid({function.module.entry, function.module.image, static_cast<unsigned>(kernel.threads),
                  static_cast<unsigned>(kernel.shared_bytes), static_cast<unsigned>(kernel.cluster),
                  launch.grid[0], launch.arguments, extents, launch.is_dependent, launch.grid[1], amd_});
      }
    } catch (const Error& error) {
      fault("kernel '{}': {}", kernel.name, error.what());
    }
  }

  gpu::Executable build(const std::vector<gpu::BoundLaunch>& launches) override {
    std::set<Function*> distinct;
    for (const gpu::BoundLaunch& launch : launches) distinct.insert(&function_of(launch));
    const std::vector functions(distinct.begin(), distinct.end());
    parallel_for(std::ssize(functions), [&](int64_t i) { functions[i]->compile(); });
    return std::make_shared<std::vector<gpu::BoundLaunch>>(launches);
  }

  void update(const gpu::Executable& executable, size_t position, const gpu::BoundLaunch& launch) override {
    if (amd_ != nullptr) fault("a HIP graph cannot be updated");
    static_cast<std::vector<gpu::BoundLaunch>*>(executable.get())->at(position) = launch;
  }

  void replay(const gpu::Executable& executable, Stream stream) override {
    for (const auto& each : *static_cast<const std::vector<gpu::BoundLaunch>*>(executable.get()))
      launch(each, stream);
  }

  void synchronize(Stream /*stream*/) override {}
  bool is_capturing(Stream /*stream*/) override { return false; }
  gpu::OwnStream create_stream() override { return nullptr; }
  gpu::Event create_event(bool is_timed) override {
    return is_timed ? std::make_shared<Clock::time_point>() : nullptr;
  }
  void record(const gpu::Event& event, Stream /*stream*/) override {
    if (event) time_of(event) = Clock::now();
  }
  void wait_on_stream(const gpu::Event& /*event*/, Stream /*stream*/) override {}
  void wait_on_host(const gpu::Event& /*event*/) override {}

 private:
  static Clock::time_point& time_of(const gpu::Event& timer) {
    return *static_cast<Clock::time_point*>(timer.get());
  }
  double seconds_between(const gpu::Event& start, const gpu::Event& end) override {
    return std::chrono::duration<double>(time_of(end) - time_of(start)).count();
  }

  std::vector<gpu::Extent> all_memory() {
    const std::lock_guard lock(mutex_);
    return transformed(allocations_, [](const auto& each) {
      return gpu::Extent{each.first, each.second, true, true};
    });
  }

  const Target& played_;
  const Card* amd_ = played_.vendor == Vendor::Amd ? &played_.card : nullptr;
  std::mutex mutex_;
  std::map<Address, int64_t> allocations_;
};

}  // namespace
}  // namespace ingot::emulator

void ingot_make_emulator(const ingot::Target& target, std::shared_ptr<ingot::gpu::Device>* device) {
  // One NVIDIA GPU runs all of NVIDIA's targets.
  *device = std::make_shared<ingot::emulator::Emulator>(
      target.vendor == ingot::Vendor::Amd ? target : ingot::all_targets()[0]);
}
