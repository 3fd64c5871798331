#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace ingot {

// The values are those of ingot_dtype in the C API, so a new type goes at the end. F8 is E4M3. Q8 lives only
// inside a model: it stores a float as the nearest integer of 8 bits. Stores to either saturate.
enum class DType { Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64, F8, Q8 };

int size_of(DType type);                          // bytes from one element to the next
int64_t bytes_for(DType type, int64_t elements);  // of a dense tensor, rounded up to whole bytes
bool is_float(DType type);
bool is_half(DType type);  // F16 or BF16
// NumPy's and PyTorch's names: "bool", "uint8", "int64", "float16", "bfloat16".
std::string to_string(DType type);
DType parse_dtype(std::string_view name);

// A dense, row-major tensor in host memory. Copies share the data.
struct HostTensor {
  DType dtype = DType::F32;
  std::vector<int64_t> shape;
  std::shared_ptr<void> data;

  // The contents are not initialised.
  static HostTensor allocate(DType dtype, std::vector<int64_t> shape);
  int64_t elements() const;
  int64_t bytes() const { return bytes_for(dtype, elements()); }
};

using Weights = std::map<std::string, HostTensor>;

}  // namespace ingot
