#pragma once

#include <atomic>
#include <future>
#include <span>

#include "gpu/device.h"
#include "ingot/view.h"

namespace ingot::runtime {

// A weight as the checkpoint has it. A model keeps these on the host, to save them and to prepare them again.
// One that was given on the device is read there until it has been downloaded. Copies share that state, and
// are for one thread at a time.
class WeightValue {
 public:
  WeightValue() = default;  // unset
  explicit WeightValue(HostTensor tensor) : host_(std::move(tensor)) {}
  // The caller's dense tensor, which must last until `take_over`. Copies of it will use `stream`.
  WeightValue(const TensorView& tensor, std::shared_ptr<gpu::Device> device, gpu::OwnStream stream);

  bool is_set() const { return host_.data != nullptr; }
  DType dtype() const { return host_.dtype; }
  const std::vector<int64_t>& shape() const { return host_.shape; }
  bool has_same_bytes(const WeightValue& other) const;
  void copy_to(gpu::Device& device, gpu::Address address, gpu::Stream stream) const;

  bool is_on_device() const { return source_ && source_->address != 0; }
  // Takes about a millisecond. The last piece releases the device's memory.
  void download_piece() const;
  const HostTensor& on_host() const;  // downloads the rest

  // Copies those that are still in the caller's memory to one block on the device, or else to the host.
  static void take_over(std::span<const WeightValue> values);

 private:
  struct Source {
    std::shared_ptr<gpu::Device> device;
    gpu::OwnStream stream;
    gpu::Address address = 0;     // 0 once all of it is on the host
    std::shared_ptr<void> owner;  // null while the memory is the caller's
    int64_t downloaded = 0;       // bytes
  };

  HostTensor host_;
  std::shared_ptr<Source> source_;
};

// Moves the weights that were given on the device to the host, in the background. That takes far longer than
// the update itself, and only frees the device's memory.
class Downloader {
 public:
  ~Downloader() { stop(); }

  // Nothing else may read the contents of the values until `stop`.
  void start(std::vector<WeightValue> values, const gpu::Device& device);
  void stop();

 private:
  std::atomic<bool> is_stopping_ = false;
  std::future<void> done_;
};

}  // namespace ingot::runtime
