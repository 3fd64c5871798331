#include "runtime/weight_value.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/parallel.h"
#include "plan/safetensors.h"

namespace ingot::runtime {

WeightValue::WeightValue(const TensorView& tensor, std::shared_ptr<gpu::Device> device, gpu::OwnStream stream)
    : host_(HostTensor::allocate(tensor.dtype, tensor.shape)),
      source_(std::make_shared<Source>(
          Source{std::move(device), std::move(stream), std::bit_cast<gpu::Address>(tensor.data)})) {}

bool WeightValue::has_same_bytes(const WeightValue& other) const {
  if (host_.bytes() != other.host_.bytes()) return false;
  if (is_on_device() && other.is_on_device() && source_->address == other.source_->address) return true;
  return plan::bytes_of(on_host()) == plan::bytes_of(other.on_host());
}

void WeightValue::copy_to(gpu::Device& device, gpu::Address address, gpu::Stream stream) const {
  if (is_on_device()) return device.copy(address, source_->address, host_.bytes(), stream);
  device.upload(address, host_.data.get(), host_.bytes(), stream);
}

void WeightValue::download_piece() const {
  constexpr int64_t kPieceBytes = 2 << 20;
  auto& [device, stream, address, owner, downloaded] = *source_;
  const int64_t bytes = std::min(kPieceBytes, host_.bytes() - downloaded);
  std::byte* to = static_cast<std::byte*>(host_.data.get()) + downloaded;
  std::memset(to, 0, bytes);  // takes the page faults outside the driver, whose locks other threads need
  device->download(to, address + downloaded, bytes, stream.get());
  downloaded += bytes;
  if (downloaded == host_.bytes()) *source_ = {};
}

const HostTensor& WeightValue::on_host() const {
  while (is_on_device()) download_piece();
  return host_;
}

void WeightValue::take_over(std::span<const WeightValue> values) {
  std::vector<std::pair<const WeightValue*, int64_t>> borrowed;  // with their offsets in the block
  int64_t total = 0;
  for (const WeightValue& value : values) {
    if (!value.is_on_device() || value.source_->owner) continue;
    borrowed.emplace_back(&value, total);
    total += gpu::aligned_bytes(value.host_.bytes());
  }
  if (borrowed.empty()) return;
  const Source first = *borrowed.front().first->source_;
  try {
    const gpu::Memory block = first.device->allocate(total);
    const gpu::Drain drain(*first.device, first.stream.get());
    for (const auto& [value, offset] : borrowed)
      value->copy_to(*first.device, block.address + offset, first.stream.get());
    first.device->synchronize(first.stream.get());
    for (const auto& [value, offset] : borrowed) {
      value->source_->address = block.address + offset;
      value->source_->owner = block.owner;
    }
  } catch (const gpu::OutOfMemory&) {
    for (const auto& [value, offset] : borrowed) value->on_host();
  }
}

void Downloader::start(std::vector<WeightValue> values, const gpu::Device& device) {
  std::erase_if(values, [](const WeightValue& value) { return !value.is_on_device(); });
  if (values.empty()) return;
  auto download = [this, values = std::move(values)] {
    for (const WeightValue& value : values) {
      while (value.is_on_device() && !is_stopping_) value.download_piece();
    }
  };
  if (!device.traits.builds_on_any_thread) return download();
  done_ = start_in_background(std::move(download));
}

// A download that failed leaves its value on the device, so whatever needs that value reports the error.
void Downloader::stop() {
  is_stopping_ = true;
  if (done_.valid()) done_.wait();
  done_ = {};
  is_stopping_ = false;
}

}  // namespace ingot::runtime
