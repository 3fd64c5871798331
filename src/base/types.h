// Element types, and tensors of them. Code asks the table of traits, and never orders the values of DType.
#pragma once

#include <array>
#include <optional>

#include "ingot/size.h"
#include "ingot/tensor.h"

namespace ingot {

enum class TypeKind { Bool, Unsigned, Signed, Float };

struct TypeTraits {
  DType type;
  std::string_view name;         // in NumPy, PyTorch and plans
  std::string_view stored_name;  // in safetensors
  std::string_view device_name;  // in kernels/
  TypeKind kind;
  int bits;
  int digits;  // bits of an integer without its sign, or of a float's significand with its leading 1

  // Floats only: the exponent's bias. From 16 bits on, it is also the exponent of the largest finite value.
  constexpr int max_exponent() const { return (1 << (bits - digits - 1)) - 1; }
};

inline constexpr auto kTypeTraits = std::to_array<TypeTraits>({
    {DType::Bool, "bool", "BOOL", "bool", TypeKind::Bool, 8, 1},
    {DType::U8, "uint8", "U8", "u8", TypeKind::Unsigned, 8, 8},
    {DType::I8, "int8", "I8", "i8", TypeKind::Signed, 8, 7},
    {DType::I16, "int16", "I16", "i16", TypeKind::Signed, 16, 15},
    {DType::I32, "int32", "I32", "i32", TypeKind::Signed, 32, 31},
    {DType::I64, "int64", "I64", "i64", TypeKind::Signed, 64, 63},
    {DType::F16, "float16", "F16", "f16", TypeKind::Float, 16, 11},
    {DType::BF16, "bfloat16", "BF16", "bf16", TypeKind::Float, 16, 8},
    {DType::F32, "float32", "F32", "float", TypeKind::Float, 32, 24},
    {DType::F64, "float64", "F64", "double", TypeKind::Float, 64, 53},
    {DType::F8, "float8_e4m3fn", "F8_E4M3", "f8", TypeKind::Float, 8, 4},
    {DType::Q8, "fixed8", "", "q8", TypeKind::Float, 8, 7},
});

constexpr const TypeTraits& traits_of(DType type) { return kTypeTraits.at(static_cast<size_t>(type)); }
constexpr int bits_of(DType type) { return traits_of(type).bits; }
constexpr bool is_narrow(DType type) { return type == DType::F8 || type == DType::Q8; }
// A float that only memory holds: arithmetic on it is fp32.
constexpr bool is_storage(DType type) {
  return traits_of(type).kind == TypeKind::Float && bits_of(type) < 32;
}
// Whether values of one type may be given for the other. Those of a narrow type mean nothing without scales.
constexpr bool converts_freely(DType a, DType b) {
  return traits_of(a).kind == TypeKind::Float && traits_of(b).kind == TypeKind::Float && !is_narrow(a) &&
         !is_narrow(b);
}
constexpr double largest_narrow(DType type) { return type == DType::F8 ? 448 : 127; }
constexpr bool is_signed_integer(DType type) { return traits_of(type).kind == TypeKind::Signed; }
constexpr bool is_integer(DType type) {  // Bool is not one
  return is_signed_integer(type) || traits_of(type).kind == TypeKind::Unsigned;
}

// The range of an integer type or of Bool.
constexpr int64_t max_integer(DType type) { return INT64_MAX >> (63 - traits_of(type).digits); }
constexpr int64_t min_integer(DType type) { return is_signed_integer(type) ? -max_integer(type) - 1 : 0; }
// What an integer type keeps of a value: its low bits.
constexpr int64_t wrap_integer(DType type, int64_t value) {
  const int unused = 64 - bits_of(type);
  return is_signed_integer(type) ? value << unused >> unused : value & max_integer(type);
}

// PyTorch's type promotion: a float over an integer, and otherwise the narrowest type that holds both.
DType promote(DType a, DType b);

int64_t count_elements(const std::vector<int64_t>& shape);
// `order` lists the axes from outermost to innermost; empty means row-major.
std::vector<int64_t> dense_strides(const std::vector<int64_t>& shape, const std::vector<int>& order = {});

Size bytes_for(DType type, const Size& elements);
// Nothing if a size is negative, or the result overflows.
std::optional<int64_t> checked_bytes_for(DType type, const std::vector<int64_t>& shape);

// One element of a tensor of floats. A store rounds to nearest, and ties to even.
double load_float(const HostTensor& tensor, int64_t index);
void store_float(const HostTensor& tensor, int64_t index, double value);
int64_t load_integer(const HostTensor& tensor, int64_t index);  // or Bool

}  // namespace ingot
