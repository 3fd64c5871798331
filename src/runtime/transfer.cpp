#include "runtime/transfer.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/format.h"
#include "runtime/layout.h"

namespace ingot::runtime {
namespace {

gpu::Address address_of(const TensorView& tensor) { return std::bit_cast<gpu::Address>(tensor.data); }

int64_t checked_bytes(const LoadedPlan& loaded, const TensorView& tensor, const plan::Port& port) {
  const int64_t bytes = bytes_for(tensor.dtype, count_elements(tensor.shape));
  if (bytes > loaded.plan.buffers[port.buffer].bytes) {
    fail(ErrorKind::Internal, "'{}' of shape {} does not fit its buffer", port.name, tensor.shape);
  }
  return bytes;
}

// The same tensor as the port lays it out, at another place.
TensorView as_port(const TensorView& tensor, const plan::Port& port, void* data) {
  return {data, tensor.dtype, tensor.shape, dense_strides(tensor.shape, port.order)};
}

gpu::Extent extent_of(const TensorView& tensor, bool written) {
  int64_t first = 0, last = tensor.strides.empty() ? count_elements(tensor.shape) - 1 : 0;
  for (size_t i = 0; i < tensor.strides.size(); ++i) {
    const int64_t reach = (tensor.shape[i] - 1) * tensor.strides[i];
    (reach < 0 ? first : last) += reach;
  }
  const int64_t bytes = size_of(tensor.dtype);
  return {address_of(tensor) + first * bytes, (last - first + 1) * bytes, written};
}

void copy_on_device(const LoadedPlan& loaded, const TensorView& from, const TensorView& to,
                    const plan::Port& port, gpu::Stream stream) {
  constexpr int kRank = plan::StridedCopy::kMaxRank;
  const CopyAxes axes = copy_axes(from, to);
  const int kernel = loaded.plan.strided_copy;
  const bool aligned = (address_of(from) | address_of(to)) % size_of(from.dtype) == 0;
  if (kernel < 0 || !aligned || std::ssize(axes.sizes) > kRank) {
    fail(ErrorKind::Input, "'{}' is strided and {}; make it contiguous", port.name,
         aligned ? "cannot be copied as it lies" : "not aligned to its elements");
  }

  plan::StridedCopy copy{address_of(from), address_of(to), count_elements(from.shape), size_of(from.dtype)};
  copy.sizes.fill(1);
  std::copy_backward(axes.sizes.begin(), axes.sizes.end(), copy.sizes.end());
  std::copy_backward(axes.source_strides.begin(), axes.source_strides.end(), copy.source_strides.end());
  std::copy_backward(axes.destination_strides.begin(), axes.destination_strides.end(),
                     copy.destination_strides.end());

  const int64_t threads = loaded.plan.kernels[kernel].threads;
  const int64_t blocks = std::min<int64_t>((copy.elements + threads - 1) / threads,
                                           loaded.device->description.multiprocessors * 32L);
  gpu::BoundLaunch launch{loaded.functions[kernel], {static_cast<uint32_t>(blocks), 1, 1}};
  launch.arguments.resize(sizeof(copy));
  std::memcpy(launch.arguments.data(), &copy, sizeof(copy));
  launch.extents = {extent_of(to, true), extent_of(from, false)};
  loaded.device->launch(launch, stream);
}

enum class Way { In, Out };

void copy_port(Way way, const LoadedPlan& loaded, const TensorView& tensor, const plan::Port& port,
               const gpu::Bindings& bindings, gpu::Stream stream) {
  const int64_t bytes = bindings.is_lent(port.buffer) ? 0 : checked_bytes(loaded, tensor, port);
  if (bytes == 0) return;
  gpu::Device& device = *loaded.device;
  const gpu::Address address = bindings.buffers[port.buffer], callers = address_of(tensor);
  const bool in = way == Way::In, addressable = tensor.device == device.description.ordinal;
  if (is_dense(tensor, port.order)) {
    if (addressable) return device.copy(in ? address : callers, in ? callers : address, bytes, stream);
    in ? device.upload(address, tensor.data, bytes, stream)
       : device.download(tensor.data, address, bytes, stream);
  } else if (addressable) {
    const TensorView own = as_port(tensor, port, std::bit_cast<void*>(address));
    copy_on_device(loaded, in ? tensor : own, in ? own : tensor, port, stream);
  } else {
    // An upload from pageable memory has read it by the time it returns.
    const HostTensor room = HostTensor::allocate(tensor.dtype, tensor.shape);
    const TensorView packed = as_port(tensor, port, room.data.get());
    if (in) copy_on_host(tensor, packed);
    copy_port(way, loaded, packed, port, bindings, stream);
    if (!in) copy_on_host(packed, tensor);
  }
}

}  // namespace

int64_t usable_bytes(const LoadedPlan& loaded, const TensorView& tensor, const plan::Port& port) {
  const bool usable = tensor.device == loaded.device->description.ordinal && address_of(tensor) % 16 == 0 &&
                      is_dense(tensor, port.order);
  return usable ? checked_bytes(loaded, tensor, port) : 0;
}

bool shares_memory(const Call& call, const TensorView& tensor) {
  if (count_elements(tensor.shape) == 0) return false;
  const gpu::Extent own = extent_of(tensor, false);
  const auto meets = [&](const TensorView& other) {
    if (&other == &tensor || other.device != tensor.device || count_elements(other.shape) == 0) return false;
    const gpu::Extent theirs = extent_of(other, false);
    return own.address < theirs.address + theirs.bytes && theirs.address < own.address + own.bytes;
  };
  return std::ranges::any_of(call.inputs, meets) || std::ranges::any_of(call.outputs, meets);
}

void copy_inputs(const LoadedPlan& loaded, const Call& call, const gpu::Bindings& bindings) {
  for (size_t i = 0; i < call.inputs.size(); ++i)
    copy_port(Way::In, loaded, call.inputs[i], loaded.plan.inputs[i], bindings, call.stream);
}

void copy_outputs(const LoadedPlan& loaded, const Call& call, const gpu::Bindings& bindings) {
  for (size_t i = 0; i < call.outputs.size(); ++i)
    copy_port(Way::Out, loaded, call.outputs[i], loaded.plan.outputs[i], bindings, call.stream);
}

}  // namespace ingot::runtime
