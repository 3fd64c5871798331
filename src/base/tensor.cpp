#include "ingot/tensor.h"

#include <new>

namespace ingot {

int64_t HostTensor::elements() const {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

HostTensor HostTensor::allocate(DType dtype, std::vector<int64_t> shape) {
  constexpr std::align_val_t kAlignment{64};
  HostTensor tensor{dtype, std::move(shape), nullptr};
  tensor.data = {::operator new(static_cast<size_t>(tensor.bytes()), kAlignment),
                 [](void* data) { ::operator delete(data, kAlignment); }};
  return tensor;
}

}  // namespace ingot
