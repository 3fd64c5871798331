// Instructions that move data between the lanes of a warp, or convert it.
#include <cstring>

#include "base/half.h"
#include "memory.h"

namespace ingot::emulator {
namespace {

void collect_votes(Warp& warp) {
  unsigned votes = 0;
  for (size_t lane = 0; lane < 32; ++lane) votes |= *static_cast<unsigned*>(warp.operands[lane]) << lane;
  for (size_t lane = 0; lane < 32; ++lane) *static_cast<unsigned*>(warp.operands[lane]) = votes;
}

struct MatrixRow {
  char* row;
  unsigned* values;
};

// Register m of lane l is word l % 4 of row l / 4 of matrix m.
template <bool kStore>
void move_matrices(Warp& warp) {
  const auto lane_at = [&](size_t lane) { return *static_cast<const MatrixRow*>(warp.operands[lane]); };
  for (size_t lane = 0; lane < 32; ++lane) {
    for (size_t matrix = 0; matrix < 4; ++matrix) {
      void* memory = lane_at(matrix * 8 + lane / 4).row + lane % 4 * 4;
      void* value = lane_at(lane).values + matrix;
      std::memcpy(kStore ? memory : value, kStore ? value : memory, 4);
    }
  }
}

// Half h of register m of lane l is half l / 4 of row l % 4 * 2 + h of matrix m.
void load_transposed(Warp& warp) {
  const auto lane_at = [&](size_t lane) { return *static_cast<const MatrixRow*>(warp.operands[lane]); };
  for (size_t lane = 0; lane < 32; ++lane) {
    for (size_t i = 0; i < 8; ++i) {
      const char* memory = lane_at(i / 2 * 8 + lane % 4 * 2 + i % 2).row + lane / 4 * 2;
      std::memcpy(reinterpret_cast<char*>(lane_at(lane).values) + i * 2, memory, 2);
    }
  }
}

template <bool kStore>
void matrix_instruction(const char* name, unsigned address, unsigned* values,
                        Warp::Action action = move_matrices<kStore>) {
  const SharedRange row = locate(address, 16, 16, name);
  access_shared(row, kStore, name);
  MatrixRow operand{row.data(), values};
  aligned_collective(name, &operand, action);
}

}  // namespace

void exchange(Warp& warp) {
  for (void* operand : warp.operands) {
    if (operand == nullptr) continue;
    auto& lane = *static_cast<Shuffle*>(operand);
    const auto* source = static_cast<const Shuffle*>(warp.operands[lane.from_lane]);
    lane.result = source != nullptr ? source->value : UINT64_MAX;  // undefined, so poison
  }
}

void shuffle(void* value, Bytes bytes, unsigned from_lane) {
  Shuffle operand{0, 0, from_lane};
  std::memcpy(&operand.value, value, bytes);
  collective("a shuffle", &operand, exchange);
  std::memcpy(value, &operand.result, bytes);
}

unsigned ballot(bool vote) {
  unsigned votes = vote ? 1 : 0;
  whole_collective("a ballot", &votes, collect_votes);
  return votes;
}

void load_matrices(unsigned* values, unsigned row) { matrix_instruction<false>("ldmatrix", row, values); }

void load_matrices_transposed(unsigned* values, unsigned row) {
  matrix_instruction<false>("ldmatrix.trans", row, values, load_transposed);
}

void store_matrices(unsigned row, const unsigned* values) {
  matrix_instruction<true>("stmatrix", row, const_cast<unsigned*>(values));
}

// A GPU gives one NaN for all.
unsigned short to_f16(float value) {
  return std::isnan(value) ? 0x7FFF : std::bit_cast<uint16_t>(Float16(value));
}
unsigned short to_bf16(float value) {
  return std::isnan(value) ? 0x7FFF : std::bit_cast<uint16_t>(BFloat16(value));
}

}  // namespace ingot::emulator
