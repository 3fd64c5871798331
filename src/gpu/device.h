#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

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

// A plan::Launch with every size and address known.
struct BoundLaunch {
  Function function;
  std::array<uint32_t, 3> grid{1, 1, 1};
  std::vector<std::byte> arguments;
  std::vector<plan::Edge> after;
};

class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;    // "NVIDIA H100 80GB HBM3"
  virtual std::string target() const = 0;  // "sm_90"
  virtual int multiprocessors() const = 0;

  virtual Memory allocate(int64_t bytes) = 0;
  virtual void upload(Address to, const void* from, int64_t bytes, Stream stream) = 0;
  virtual void download(void* to, Address from, int64_t bytes, Stream stream) = 0;  // waits for the stream
  virtual void copy(Address to, Address from, int64_t bytes, Stream stream) = 0;
  virtual void fill(Address to, uint8_t byte, int64_t bytes, Stream stream) = 0;

  virtual Function load(const plan::Kernel& kernel, const std::map<std::string, std::string>& headers) = 0;
  virtual std::array<std::byte, 128> encode(const plan::TensorMap& map, Address base,
                                            const SymbolValues& symbols) = 0;
  virtual void launch(const BoundLaunch& launch, Stream stream) = 0;
  virtual Executable build(const std::vector<BoundLaunch>& launches) = 0;
  virtual void replay(const Executable& executable, Stream stream) = 0;
  virtual void synchronize(Stream stream) = 0;
  // Seconds that the device spends on what `enqueue` puts on the stream. It waits for that work.
  virtual double time(Stream stream, const std::function<void()>& enqueue) = 0;
};

struct Bindings {
  SymbolValues symbols;
  std::vector<Address> buffers;  // by index in the plan
  Address error_word = 0;
};

// Evaluates the grid and packs the arguments. `after` is left empty.
BoundLaunch bind(Device& device, const plan::Launch& launch, Function function, const Bindings& bindings);

// "cuda:N" or "emulator". The error says what is missing and what to do.
std::shared_ptr<Device> open_device(const std::string& name);

}  // namespace ingot::gpu
