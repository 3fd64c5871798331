// The instructions that the emulator's library executes for the current thread. Kernels compiled for the host
// call them through the headers in arch/. Each throws where the hardware would fault, hang or race.
#pragma once

namespace ingot::emulator {

using Bytes = decltype(sizeof(0));

unsigned thread_index();
unsigned block_index();
unsigned block_count();
unsigned part_index();

void load_global(void* value, const void* address, Bytes bytes, Bytes alignment);
void store_global(void* address, const void* value, Bytes bytes, Bytes alignment);
void check_access(const void* address, Bytes bytes, Bytes alignment,
                  bool is_write);  // through a plain pointer
void divide_by_zero();
char* shared_memory();
unsigned shared_address(const void* pointer);
unsigned address_in_block(unsigned address, unsigned rank);
void fence_async_shared();

void wait_for_earlier_kernels();
void sync_block();
void sync_threads(unsigned barrier, unsigned threads);
void signal_threads(unsigned barrier, unsigned threads);
void arrive_in_cluster();
void wait_for_cluster();

void sync_warp();
void converge(const char* instruction);  // for those with no other effect here
void shuffle(void* value, Bytes bytes, unsigned from_lane);
unsigned ballot(bool vote);
void load_matrices(unsigned* values, unsigned row);
void load_matrices_transposed(unsigned* values, unsigned row);
void store_matrices(unsigned row, const unsigned* values);

void copy_async(unsigned to, const void* from, unsigned bytes);
void commit_copies();
void wait_for_copies(unsigned pending);
enum class Operands { F16, BF16, TF32, F32, F8, Q8 };  // the sums of Q8 are integers
void mma(float* sums, const unsigned* a, const unsigned* b, Operands operands);

unsigned die_count();
void sync_wave();
float wave_shuffle_xor(float value, unsigned lane_mask);
void mfma(float* sums, const void* a, const void* b, Operands operands);

void prefetch_bytes(const void* first, unsigned bytes);
void barrier_init(unsigned barrier, unsigned arrivals);
void barrier_arrive(unsigned barrier, unsigned bytes, bool may_be_remote);
void barrier_wait(unsigned barrier, unsigned parity);
void send(unsigned remote, unsigned remote_barrier, const float* four);

struct TensorCopy {
  const void* map;
  int at[5];
  unsigned shared;
  bool im2col = false;
  unsigned offsets[3] = {};  // along w, h and d
  int rank = 4;
};
void tma_prefetch(const TensorCopy& copy);
void tma_load(const TensorCopy& copy, unsigned barrier);
void tma_load_multicast(const TensorCopy& copy, unsigned barrier, unsigned ranks);
void tma_store(const TensorCopy& copy);
void tma_wait_stores(unsigned pending);

struct Multiplication {
  void* sums;
  int n;
  const unsigned* a_registers;  // null where `a` is a descriptor
  unsigned long long a, b;
  Operands operands;
  bool transpose_b, accumulate;
};
void wgmma(const Multiplication& multiplication);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(unsigned pending);

inline float from_bf16(unsigned short bits) { return __builtin_bit_cast(float, unsigned{bits} << 16); }

inline float from_f16(unsigned short bits) {
  // In place, the exponent is 112 too small, which one multiplication mends for subnormal numbers too.
  const unsigned magnitude = (bits & 0x7fffU) << 13, sign = (bits & 0x8000U) << 16;
  const unsigned finite = __builtin_bit_cast(unsigned, __builtin_bit_cast(float, magnitude) * 0x1p112F);
  return __builtin_bit_cast(float, sign | finite | (magnitude >= 0x7c00U << 13 ? 0x7f800000U : 0));
}

// Both round to nearest even.
unsigned short to_f16(float value);
unsigned short to_bf16(float value);

}  // namespace ingot::emulator
