// cp.async and mma.
#include <bit>
#include <cstring>

#include "memory.h"

namespace ingot::emulator {
namespace {

struct Fragments {
  float* sums;
  const unsigned *a, *b;
  Operands operands;
};

// Lane l holds word l % 4 of row l / 4 in each block of 8 rows by 16 bytes. A's four blocks go down, then
// across.
void multiply(Warp& warp) {
  const auto lane_at = [&](size_t lane) { return *static_cast<const Fragments*>(warp.operands[lane]); };
  const Operands operands = lane_at(0).operands;
  // A word is two halves, or one tf32 and a zero.
  const auto unpack = [&](unsigned word, float* pair) {
    const auto widen = operands == Operands::F16 ? from_f16 : from_bf16;
    pair[0] = operands == Operands::TF32 ? std::bit_cast<float>(word & ~0x1fffU) : widen(word & 0xffffU);
    pair[1] = operands == Operands::TF32 ? 0 : widen(word >> 16);
  };
  std::array<std::array<float, 16>, 16> a{};
  std::array<std::array<float, 16>, 8> b{};
  for (size_t lane = 0; lane < 32; ++lane) {
    for (size_t i = 0; i < 4; ++i)
      unpack(lane_at(lane).a[i], &a[i % 2 * 8 + lane / 4][i / 2 * 8 + lane % 4 * 2]);
    for (size_t i = 0; i < 2; ++i) unpack(lane_at(lane).b[i], &b[lane / 4][i * 8 + lane % 4 * 2]);
  }
  for (size_t lane = 0; lane < 32; ++lane) {
    for (size_t i = 0; i < 4; ++i) {
      float sum = 0;
      for (size_t k = 0; k < 16; ++k) sum += a[i / 2 * 8 + lane / 4][k] * b[lane % 4 * 2 + i % 2][k];
      lane_at(lane).sums[i] += sum;
    }
  }
}

}  // namespace

void mma(float* sums, const unsigned* a, const unsigned* b, Operands operands) {
  Fragments fragments{sums, a, b, operands};
  aligned_collective("mma", &fragments, multiply);
}

void copy_async(unsigned to, const void* from, unsigned bytes) {
  const auto address = reinterpret_cast<uintptr_t>(from);
  if (bytes > 16 || address % 16 != 0)
    fault("a cp.async of {} bytes starts {} past a multiple of 16", bytes, address % 16);
  if (bytes > 0) check_global(address, bytes, false, "a cp.async");
  const SharedRange range = locate(to, 16, 16, "a cp.async");
  begin_async_write(range, "a cp.async");
  this_thread().copies.emplace_back(this_thread().committed_groups, [=] {
    std::memset(range.data(), 0, 16);
    std::memcpy(range.data(), from, bytes);
    end_async_write(range);
  });
}

void commit_copies() { ++this_thread().committed_groups; }

void wait_for_copies(unsigned pending) {
  Thread& thread = this_thread();
  auto next = thread.copies.begin();
  for (; next != thread.copies.end() && next->first + pending < thread.committed_groups; ++next)
    next->second();
  thread.copies.erase(thread.copies.begin(), next);
}

}  // namespace ingot::emulator
