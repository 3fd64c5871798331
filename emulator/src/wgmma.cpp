// wgmma.mma_async on halves or tf32, from the matrix descriptors as the PTX manual defines them. Each warp
// does its own 16 rows, and only once it waits for them.
#include <cstring>

#include "memory.h"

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

  // Calls `put(row, k, bits)` for each element, and lets go of the memory.
  template <class Put>
  void read(const Put& put) const {
    for (size_t i = 0; i < chunks_.size(); ++i) {
      std::array<uint16_t, 8> halves{};
      std::memcpy(halves.data(), chunks_[i].data(), sizeof(halves));
      end_async_read(chunks_[i]);
      for (size_t j = 0; j < 8; ++j) {
        if (mn_major_) {
          put(i / kDepth * 8 + j, i % kDepth, halves[j]);
        } else {
          put(i / 2, i % 2 * 8 + j, halves[j]);
        }
      }
    }
  }

 private:
  std::vector<SharedRange> chunks_;
  bool mn_major_ = false;
};

struct InFlight {
  Multiplication shape;
  std::array<float*, 32> sums;
  std::array<std::array<uint16_t, kDepth>, kRows> a_halves;  // where they came from registers
  Operand a, b;
};

// Too large for a fiber's stack.
std::array<std::array<float, kMostColumns>, kDepth> b_values;

void multiply(InFlight& work) {
  // A float comes as two halves, the low one first. It counts at the second, and the first is a zero.
  uint32_t low = 0;
  const auto widen = [&](size_t k, uint16_t bits) {
    if (!work.shape.is_tf32) return work.shape.is_bf16 ? from_bf16(bits) : from_f16(bits);
    if (k % 2 == 0) low = bits & 0xe000U;
    return k % 2 == 0 ? 0 : std::bit_cast<float>(uint32_t{bits} << 16 | low);
  };
  work.a.read([&](size_t row, size_t k, uint16_t bits) { work.a_halves[row][k] = bits; });
  work.b.read([&](size_t column, size_t k, uint16_t bits) { b_values[k][column] = widen(k, bits); });
  for (size_t row = 0; row < kRows; ++row) {
    std::array<float, kDepth> a{};
    for (size_t k = 0; k < kDepth; ++k) a[k] = widen(k, work.a_halves[row][k]);
    for (int column = 0; column < work.shape.n; column += 8) {
      std::array<float, 8> dots{};
      for (size_t k = 0; k < kDepth; ++k) {
#pragma GCC unroll 8
        for (int j = 0; j < 8; ++j) dots[j] += a[k] * b_values[k][column + j];
      }
      // Of each eight columns, a lane has two neighbours in its first row, then the same two eight rows on.
      for (size_t j = 0; j < 8; ++j) {
        float& sum = work.sums[row % 8 * 4 + j / 2][column / 2 + row / 8 * 2 + j % 2];
        sum = work.shape.accumulate ? sum + dots[j] : dots[j];
      }
    }
  }
}

void issue(Warp& warp) {
  InFlight work{*static_cast<const Multiplication*>(warp.operands[0])};
  const Multiplication& first = work.shape;
  if (!warp.fenced) fault("issues its first wgmma with no wgmma_fence before it");
  if (first.is_tf32 && first.transpose_b) fault("wgmma cannot transpose tf32");
  if (first.n % 8 != 0 || first.n > kMostColumns) fault("wgmma cannot have n = {}", first.n);
  for (size_t lane = 0; lane < 32; ++lane) {
    const auto& mine = *static_cast<const Multiplication*>(warp.operands[lane]);
    if (mine.a != first.a || mine.b != first.b || mine.n != first.n || mine.accumulate != first.accumulate) {
      fault("lanes 0 and {} of a warp issue different wgmma", lane);
    }
    work.sums[lane] = mine.sums;
    for (size_t i = 0; i < 4 && mine.a_registers != nullptr; ++i) {
      std::memcpy(&work.a_halves[lane / 4 + i % 2 * 8][lane % 4 * 2 + i / 2 * 8], mine.a_registers + i, 4);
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
