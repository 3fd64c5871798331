#include <algorithm>
#include <cstring>
#include <random>

#include "tune/timers.h"

namespace ingot::tune {
namespace {

constexpr int64_t kNoiseBytes = int64_t{1} << 20;

uint64_t random_bits(DType dtype, std::mt19937_64& random) {
  const uint64_t bits = random();
  switch (dtype) {
    case DType::F16: return (bits & 0x87ff) | 0x3000;
    case DType::BF16: return (bits & 0x80ff) | 0x3e00;
    case DType::F32: return (bits & 0x80ffffff) | 0x3e000000;
    case DType::F64: return (bits & 0x801fffffffffffff) | 0x3fc0000000000000;
    case DType::F8: return (bits & 0x8f) | 0x20;
    case DType::Q8: return bits % 63 - 31;
    default: return 1;
  }
}

}  // namespace

gpu::Memory Noise::buffer(DType dtype, int64_t bytes) {
  if (!patterns_.contains(dtype)) {
    std::mt19937_64 random(1);
    std::vector<std::byte> noise(kNoiseBytes);
    for (int64_t at = 0; at < kNoiseBytes; at += size_of(dtype)) {
      const uint64_t bits = random_bits(dtype, random);
      std::memcpy(&noise[at], &bits, size_of(dtype));
    }
    patterns_[dtype] = device_.allocate(kNoiseBytes);
    device_.upload(patterns_[dtype].address, noise.data(), kNoiseBytes, nullptr);
    device_.synchronize(nullptr);
  }
  gpu::Memory memory = device_.allocate(bytes);
  device_.copy(memory.address, patterns_[dtype].address, std::min(bytes, kNoiseBytes), nullptr);
  for (int64_t done = kNoiseBytes; done < bytes; done *= 2) {
    device_.copy(memory.address + done, memory.address, std::min(done, bytes - done), nullptr);
  }
  return memory;
}

}  // namespace ingot::tune
