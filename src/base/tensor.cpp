#include "ingot/tensor.h"

#include <array>
#include <new>

#include "base/format.h"

namespace ingot {
namespace {

struct TypeInfo {
  std::string_view name;
  int bytes;
};

constexpr std::array<TypeInfo, 10> kTypes{{{"bool", 1},
                                           {"uint8", 1},
                                           {"int8", 1},
                                           {"int16", 2},
                                           {"int32", 4},
                                           {"int64", 8},
                                           {"float16", 2},
                                           {"bfloat16", 2},
                                           {"float32", 4},
                                           {"float64", 8}}};

}  // namespace

int size_of(DType type) { return kTypes.at(static_cast<size_t>(type)).bytes; }
bool is_float(DType type) { return type >= DType::F16; }
bool is_half(DType type) { return type == DType::F16 || type == DType::BF16; }
std::string to_string(DType type) { return std::string(kTypes.at(static_cast<size_t>(type)).name); }

DType parse_dtype(std::string_view name) {
  std::vector<std::string> known;
  for (size_t i = 0; i < kTypes.size(); ++i) {
    if (kTypes[i].name == name) return static_cast<DType>(i);
    known.emplace_back(kTypes[i].name);
  }
  fail(ErrorKind::Compile, "type '{}' is not supported; use one of {}", name, join(known, ", "));
}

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
