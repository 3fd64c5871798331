// What one compile shapes its kernels for. They are right on any number of multiprocessors.
#pragma once

#include <cstdint>
#include <optional>

#include "base/types.h"
#include "target/target.h"

namespace ingot::codegen {

constexpr int kSectorBytes = 32;            // the least that L2 moves
constexpr int kReservedSharedBytes = 1024;  // the driver keeps them for each block

constexpr int64_t blocks_of(int64_t count, int64_t block) { return (count + block - 1) / block; }
inline bool has_tiled_kernels(DType dtype) { return is_half(dtype) || dtype == DType::F32; }

enum class Arithmetic { Tensor, Tf32x3, Ieee };  // as in kernels/common/cores_sm80.cuh
std::string to_string(Arithmetic arithmetic);
// Which of a GPU's peak rates bounds a kernel, the highest first.
enum class Rate { Narrow, Half, Tf32, Tf32x3, Fp32, Fp64 };
std::string to_string(Rate rate);
inline Rate plain_rate(DType dtype) { return dtype == DType::F64 ? Rate::Fp64 : Rate::Fp32; }

struct Machine {
  const Target* target;
  std::optional<int> device_multiprocessors;  // of the GPU that will run the model, if it is known
  Arithmetic fp32 = Arithmetic::Ieee;

  int multiprocessors() const {
    return device_multiprocessors.value_or(target->measured_card.multiprocessors);
  }
  // For the cost models that go by the rates of the target's own card.
  int card_multiprocessors() const { return device_multiprocessors.value_or(target->card.multiprocessors); }
  Arithmetic arithmetic_for(DType dtype) const { return is_storage(dtype) ? Arithmetic::Tensor : fp32; }
  Rate tiled_rate(DType dtype) const {
    if (is_storage(dtype)) return is_narrow(dtype) ? Rate::Narrow : Rate::Half;
    return fp32 == Arithmetic::Ieee ? Rate::Fp32 : fp32 == Arithmetic::Tensor ? Rate::Tf32 : Rate::Tf32x3;
  }
  // Whether its matmul kernels take such operands on tiles.
  bool multiplies(DType dtype) const {
    return dtype == DType::F8   ? target->has_fp8
           : dtype == DType::Q8 ? target->has_int8
                                : has_tiled_kernels(dtype);
  }
  bool has_wgmma_for(DType dtype) const { return target->has_wgmma && is_half(dtype); }
  bool has_mfma() const { return target->cores == MatrixCores::Mfma; }
  // What each of so many blocks on one multiprocessor may have.
  int shared_bytes_for(int resident) const {
    return target->card.shared_bytes / resident - kReservedSharedBytes;
  }
  double seconds_of(double clocks) const { return clocks / target->card.hertz; }
};

}  // namespace ingot::codegen
