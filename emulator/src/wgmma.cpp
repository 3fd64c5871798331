// wgmma.mma_async, from the matrix descriptors as the PTX manual defines them. Each warp
// does its own 16 rows, and only once it waits for them.
#include <cstring>

#include "products.h"

namespace ingot::emulator {
namespace {

constexpr int kDepth = 16, kRows = 16, kMostColumns = 256;

// An operand in shared memory, as chunks of eight halves.
class Operand {
 public:
  Operand() = default;

  // Rows `first` to `first + count` along m or n.
  Operand(uint64_t descriptor, bool mn_major, unsigned first, unsigned count) : mn_major_(mn_major) {
    const auto field = [&](int bit) { return static_cast<unsigned>(descriptor >> bit & 0x3FFF) << 4; };
    const unsigned start = field(0), leading = field(16), stride = field(32);
    const unsigned span = std::array{0U, 128U, 64U, 32U}[descriptor >> 62];
    if ((descriptor & 0x3FFF'C000'C000'C000) != 0) {
      fault("the wgmma descriptor {:#x} has reserved bits set, or a base offset, which is not emulated",
            descriptor);
    }
    const auto add = [&](unsigned offset) {
      chunks_.push_back(
          locate(address_in_block(swizzle(start + offset, span), this_block().rank), 16, 16, "wgmma"));
      begin_async_read(chunks_.back(), "wgmma");
    };
    chunks_.reserve(size_t{count} * 2);
    if (!mn_major) {
      for (unsigned row = first; row < first + count; ++row) {
        for (unsigned half = 0; half < 2; ++half) {
          add(row / 8 * stride + (span == 0 ? row % 8 * 16 + half * leading : row % 8 * span + half * 16));
        }
      }
      return;
    }
    for (unsigned row = first; row < first + count; row += 8) {
      for (unsigned k = 0; k < kDepth; ++k) {
        add(span == 0 ? row / 8 * stride + k % 8 * 16 + k / 8 * leading
                      : row * 2 / span * leading + row * 2 % span + k % 8 * span + k / 8 * stride);
      }
    }
  }

  // Fills the rows, and lets go of the memory.
  void read(RowBytes* rows) const {
    for (size_t i = 0; i < chunks_.size(); ++i) {
      const auto* halves = reinterpret_cast<const char*>(chunks_[i].data());
      if (!mn_major_) std::memcpy(&rows[i / 2][i % 2 * 16], halves, 16);
      for (size_t j = 0; j < 8 && mn_major_; ++j)
        std::memcpy(&rows[i / kDepth * 8 + j][i % kDepth * 2], halves + 2 * j, 2);
      end_async_read(chunks_[i]);
    }
  }

 private:
  std::vector<SharedRange> chunks_;
  bool mn_major_ = false;
};

struct InFlight {
  Multiplication shape;
  std::array<void*, 32> sums;
  std::array<RowBytes, kRows> a_bytes;  // where they came from registers
  Operand a, b;
};

// Too large for a fiber's stack.
std::array<RowBytes, kMostColumns> b_bytes;
std::array<std::array<float, kMostColumns>, kDepthBytes> b_values;

void multiply(InFlight& work) {
  const Operands operands = work.shape.operands;
  const size_t depth = depth_of(operands);
  work.a.read(work.a_bytes.data());
  work.b.read(b_bytes.data());
  for (int column = 0; column < work.shape.n; ++column) {
    const RowValues b = values_of(b_bytes[column], operands);
    for (size_t k = 0; k < depth; ++k) b_values[k][column] = b[k];
  }
  for (size_t row = 0; row < kRows; ++row) {
    const RowValues a = values_of(work.a_bytes[row], operands);
    for (int column = 0; column < work.shape.n; column += 8) {
      std::array<float, 8> dots{};
      for (size_t k = 0; k < depth; ++k) {
#pragma GCC unroll 8
        for (int j = 0; j < 8; ++j) dots[j] += a[k] * b_values[k][column + j];
      }
      // Of each eight columns, a lane has two neighbours in its first row, then the same two eight rows on.
      for (size_t j = 0; j < 8; ++j) {
        add_to_sum(work.sums[row % 8 * 4 + j / 2], column / 2 + row / 8 * 2 + j % 2, dots[j], operands,
                   work.shape.accumulate);
      }
    }
  }
}

void issue(Warp& warp) {
  InFlight work{*static_cast<const Multiplication*>(warp.operands[0])};
  const Multiplication& first = work.shape;
  if (!warp.fenced) fault("issues its first wgmma with no wgmma_fence before it");
  if (depth_of(first.operands) != kDepth && first.transpose_b) fault("wgmma can transpose only halves");
  if (first.n % 8 != 0 || first.n > kMostColumns) fault("wgmma cannot have n = {}", first.n);
  for (size_t lane = 0; lane < 32; ++lane) {
    const auto& mine = *static_cast<const Multiplication*>(warp.operands[lane]);
    if (mine.a != first.a || mine.b != first.b || mine.n != first.n || mine.accumulate != first.accumulate) {
      fault("lanes 0 and {} of a warp issue different wgmma", lane);
    }
    work.sums[lane] = mine.sums;
    for (size_t i = 0; i < 4 && mine.a_registers != nullptr; ++i) {
      std::memcpy(&work.a_bytes[lane / 4 + i % 2 * 8][lane % 4 * 4 + i / 2 * 16], mine.a_registers + i, 4);
    }
  }
  if (first.a_registers == nullptr) work.a = Operand(first.a, false, warp.index % 4 * kRows, kRows);
  work.b = Operand(first.b, first.transpose_b, 0, first.n);
  ++warp.multiplications;
  warp.open_group.emplace_back([work = std::move(work)]() mutable { multiply(work); });
}

void finish_groups(Warp& warp) {
  const unsigned pending = *static_cast<const unsigned*>(warp.operands[0]);
  for (; warp.groups.size() > pending; warp.groups.erase(warp.groups.begin())) {
    for (const Deferred& multiplication : warp.groups.front()) multiplication();
  }
}

}  // namespace

void wgmma(const Multiplication& multiplication) {
  aligned_collective("wgmma", const_cast<Multiplication*>(&multiplication), issue);
}

void wgmma_fence() {
  aligned_collective("wgmma_fence", nullptr, [](Warp& warp) { warp.fenced = true; });
}

void wgmma_commit() {
  aligned_collective("wgmma_commit", nullptr,
                     [](Warp& warp) { warp.groups.emplace_back().swap(warp.open_group); });
}

void wgmma_wait(unsigned pending) { aligned_collective("wgmma_wait", &pending, finish_groups); }

}  // namespace ingot::emulator
