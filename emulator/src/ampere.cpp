// cp.async and mma.
#include <bit>
#include <cstring>

#include "products.h"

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
  std::array<RowBytes, 16> a_bytes{};
  std::array<RowBytes, 8> b_bytes{};
  for (size_t lane = 0; lane < 32; ++lane) {
    for (size_t i = 0; i < 4; ++i)
      std::memcpy(&a_bytes[i % 2 * 8 + lane / 4][i / 2 * 16 + lane % 4 * 4], lane_at(lane).a + i, 4);
    for (size_t i = 0; i < 2; ++i)
      std::memcpy(&b_bytes[lane / 4][i * 16 + lane % 4 * 4], lane_at(lane).b + i, 4);
  }
  std::array<RowValues, 8> b{};
  for (size_t column = 0; column < 8; ++column) b[column] = values_of(b_bytes[column], operands);
  for (size_t row = 0; row < 16; ++row) {
    const RowValues a = values_of(a_bytes[row], operands);
    for (size_t column = 0; column < 8; ++column) {
      float dot = 0;
      for (size_t k = 0; k < depth_of(operands); ++k) dot += a[k] * b[column][k];
      add_to_sum(lane_at(row % 8 * 4 + column / 2).sums, row / 8 * 2 + column % 2, dot, operands);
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
