// AMD's instructions, which take all 64 lanes of a wave. The layouts are those of the CDNA 2 and 3 manuals.
#include "memory.h"

namespace ingot::emulator {
namespace {

constexpr size_t kWaveLanes = 64;

void wave_collective(const char* instruction, void* operand, Warp::Action action) {
  if (cluster.grid.amd == nullptr) fault("executes {}, which only AMD's GPUs have", instruction);
  Warp& wave = this_block().waves[this_thread().index / kWaveLanes];
  if (wave.alive != kWaveLanes) fault("executes {} with only {} lanes", instruction, wave.alive);
  join_lanes(wave, this_thread().index % kWaveLanes, instruction, operand, action);
}

struct Quarters {
  float* sums;
  const void *a, *b;
  Operands operands;
};

float element_of(const void* quarter, size_t i, Operands operands) {
  if (operands == Operands::F32) return *static_cast<const float*>(quarter);
  const unsigned short bits = static_cast<const unsigned short*>(quarter)[i];
  const bool is_subnormal = (bits & (operands == Operands::F16 ? 0x7c00 : 0x7f80)) == 0;
  if (is_subnormal && cluster.grid.amd->flushes_halves) return 0;
  return operands == Operands::F16 ? from_f16(bits) : from_bf16(bits);
}

// A[i][k] and B[k][i] are in lane 16 * (k / each) + i. D[i][j] is register i % 4 of lane 16 * (i / 4) + j.
void multiply_quarters(Warp& wave) {
  const auto lane_at = [&](size_t lane) { return *static_cast<const Quarters*>(wave.operands[lane]); };
  const Operands operands = lane_at(0).operands;
  const size_t each = operands == Operands::F32 ? 1 : 4;
  std::array<std::array<float, 16>, 16> a{}, b{};
  for (size_t lane = 0; lane < kWaveLanes; ++lane) {
    for (size_t i = 0; i < each; ++i) {
      a[lane % 16][lane / 16 * each + i] = element_of(lane_at(lane).a, i, operands);
      b[lane / 16 * each + i][lane % 16] = element_of(lane_at(lane).b, i, operands);
    }
  }
  for (size_t i = 0; i < 16; ++i) {
    std::array<float, 16> row{};
    for (size_t k = 0; k < 4 * each; ++k) {
      for (size_t j = 0; j < 16; ++j) row[j] += a[i][k] * b[k][j];
    }
    for (size_t j = 0; j < 16; ++j) lane_at(i / 4 * 16 + j).sums[i % 4] += row[j];
  }
}

}  // namespace

unsigned die_count() { return cluster.grid.amd != nullptr ? cluster.grid.amd->dies : 1; }
void sync_wave() { wave_collective("sync_wave", nullptr, nullptr); }

float wave_shuffle_xor(float value, unsigned lane_mask) {
  Shuffle operand{std::bit_cast<uint32_t>(value), 0,
                  static_cast<unsigned>((this_thread().index ^ lane_mask) % kWaveLanes)};
  wave_collective("ds_bpermute", &operand, exchange);
  return std::bit_cast<float>(static_cast<uint32_t>(operand.result));
}

void mfma(float* sums, const void* a, const void* b, Operands operands) {
  Quarters quarters{sums, a, b, operands};
  wave_collective("v_mfma", &quarters, multiply_quarters);
}

}  // namespace ingot::emulator
