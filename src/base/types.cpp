#include "base/types.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <new>
#include <numeric>

#include "base/format.h"
#include "base/half.h"

namespace ingot {
namespace {

static_assert(std::ranges::all_of(kTypeTraits,
                                  [](const TypeTraits& row) { return &traits_of(row.type) == &row; }),
              "the rows are in the order of DType");

bool holds_values_of(const TypeTraits& wide, const TypeTraits& narrow) {
  const bool has_range = wide.kind == TypeKind::Float ? wide.max_exponent() >= narrow.max_exponent()
                                                      : min_integer(wide.type) <= min_integer(narrow.type);
  return has_range && wide.digits >= narrow.digits;
}

// A double that went through Float16 or BFloat16 would be rounded twice.
uint16_t encode_half(DType type, double value) {
  const int fraction_bits = traits_of(type).digits - 1, bias = traits_of(type).max_exponent();
  const int infinity = 0x7FFF >> fraction_bits << fraction_bits;
  if (std::isnan(value)) return 0x7FFF;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isinf(value)) return sign | infinity;
  const int exponent = std::max(value == 0 ? -bias : std::ilogb(value), 1 - bias);
  // A fraction that rounds up to the next power of two carries into the exponent by itself.
  const auto units = static_cast<int>(std::nearbyint(std::ldexp(std::abs(value), fraction_bits - exponent)));
  return sign | std::min(((exponent + bias - 1) << fraction_bits) + units, infinity);
}

template <class T>
T load_element(const HostTensor& tensor, int64_t index) {
  T value{0.0F};  // a file's tensors need not be aligned
  std::memcpy(&value, static_cast<const std::byte*>(tensor.data.get()) + index * sizeof(T), sizeof(T));
  return value;
}

}  // namespace

bool is_float(DType type) { return traits_of(type).kind == TypeKind::Float; }
bool is_half(DType type) { return is_float(type) && bits_of(type) == 16; }
std::string to_string(DType type) { return std::string(traits_of(type).name); }

DType parse_dtype(std::string_view name) {
  std::vector<std::string> known;
  for (const TypeTraits& row : kTypeTraits) {
    if (row.name == name) return row.type;
    if (row.type != DType::Q8) known.emplace_back(row.name);
  }
  fail(ErrorKind::Compile, "type '{}' is not supported; use one of {}", name, join(known, ", "));
}

DType promote(DType a, DType b) {
  if (is_float(a) != is_float(b)) return is_float(a) ? a : b;
  const TypeTraits* best = &traits_of(is_float(a) ? DType::F64 : DType::I64);
  for (const TypeTraits& row : kTypeTraits) {
    if (is_float(row.type) == is_float(a) && holds_values_of(row, traits_of(a)) &&
        holds_values_of(row, traits_of(b)) && row.digits < best->digits)
      best = &row;
  }
  return best->type;
}

int size_of(DType type) {
  if (bits_of(type) % 8 != 0) fail(ErrorKind::Internal, "an element of {} has no address of its own", type);
  return bits_of(type) / 8;
}

// By groups of eight elements, which fill whole bytes, so that the count of bits cannot overflow.
int64_t bytes_for(DType type, int64_t elements) {
  return elements / 8 * bits_of(type) + (elements % 8 * bits_of(type) + 7) / 8;
}

Size bytes_for(DType type, const Size& elements) {
  return bits_of(type) % 8 == 0 ? elements * size_of(type) : ceil_div(elements * bits_of(type), 8);
}

std::optional<int64_t> checked_bytes_for(DType type, const std::vector<int64_t>& shape) {
  int64_t elements = 1;
  for (const int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(elements, size, &elements) ||
        elements / 8 >= INT64_MAX / bits_of(type))
      return std::nullopt;
  }
  return bytes_for(type, elements);
}

int64_t count_elements(const std::vector<int64_t>& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

std::vector<int64_t> dense_strides(const std::vector<int64_t>& shape, const std::vector<int>& order) {
  std::vector<int64_t> strides(shape.size());
  int64_t stride = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    const size_t axis = order.empty() ? i : order[i];
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return strides;
}

int64_t HostTensor::elements() const { return count_elements(shape); }

HostTensor HostTensor::allocate(DType dtype, std::vector<int64_t> shape) {
  constexpr std::align_val_t kAlignment{64};
  HostTensor tensor{dtype, std::move(shape), nullptr};
  tensor.data = {::operator new(static_cast<size_t>(tensor.bytes()), kAlignment),
                 [](void* data) { ::operator delete(data, kAlignment); }};
  return tensor;
}

double load_float(const HostTensor& tensor, int64_t index) {
  if (tensor.dtype == DType::F16) return float{load_element<Float16>(tensor, index)};
  if (tensor.dtype == DType::BF16) return float{load_element<BFloat16>(tensor, index)};
  if (tensor.dtype == DType::F8) return float{load_element<Float8>(tensor, index)};
  if (tensor.dtype == DType::Q8) return float{load_element<Fixed8>(tensor, index)};
  return tensor.dtype == DType::F32 ? load_element<float>(tensor, index)
                                    : load_element<double>(tensor, index);
}

void store_float(const HostTensor& tensor, int64_t index, double value) {
  if (is_half(tensor.dtype)) {
    static_cast<uint16_t*>(tensor.data.get())[index] = encode_half(tensor.dtype, value);
  } else if (tensor.dtype == DType::F8) {
    static_cast<Float8*>(tensor.data.get())[index] = Float8(static_cast<float>(value));
  } else if (tensor.dtype == DType::Q8) {
    static_cast<Fixed8*>(tensor.data.get())[index] = Fixed8(static_cast<float>(value));
  } else if (tensor.dtype == DType::F32) {
    static_cast<float*>(tensor.data.get())[index] = static_cast<float>(value);
  } else {
    static_cast<double*>(tensor.data.get())[index] = value;
  }
}

int64_t load_integer(const HostTensor& tensor, int64_t index) {
  const int bytes = size_of(tensor.dtype);
  int64_t value = 0;
  std::memcpy(&value, static_cast<const std::byte*>(tensor.data.get()) + index * bytes, bytes);
  return tensor.dtype == DType::Bool ? int64_t{value != 0} : wrap_integer(tensor.dtype, value);
}

}  // namespace ingot
