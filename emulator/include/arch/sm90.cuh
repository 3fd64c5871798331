// The emulator's version of kernels/arch/sm90.cuh, which documents these functions.
#pragma once

#include "arch/sm80.cuh"
#include "arch/sm90_wgmma.cuh"

namespace ingot {

struct alignas(64) TensorMap {
  u64 opaque[16];
};

struct Coordinates {
  int x, y, z, w;
};

using emulator::address_in_block;
using emulator::arrive_in_cluster;
using emulator::barrier_init;
using emulator::barrier_wait;
using emulator::fence_async_shared;
using emulator::prefetch_bytes;
using emulator::signal_threads;
using emulator::sync_threads;
using emulator::wait_for_cluster;

inline void sync_cluster() { arrive_in_cluster(), wait_for_cluster(); }

// PTX does not say which lane is elected, so a kernel that counts on lane 0 should fail here.
inline bool elect_one() {
  emulator::converge("elect_one");
  return thread_index() % 32 == 7;
}

template <int kCount>
void shrink_registers() {
  static_assert(kCount >= 24 && kCount <= 256 && kCount % 8 == 0);
  emulator::converge("setmaxnreg");
}

template <int kCount>
void grow_registers() {
  shrink_registers<kCount>();
}

inline void send(u32 remote, u32 remote_barrier, float a, float b, float c, float d) {
  const float four[] = {a, b, c, d};
  emulator::send(remote, remote_barrier, four);
}

inline void fence_barrier_init() {}
inline void barrier_arrive(u32 barrier) { emulator::barrier_arrive(barrier, 0, false); }
inline void barrier_arrive_remote(u32 remote_barrier) { emulator::barrier_arrive(remote_barrier, 0, true); }
inline void barrier_expect(u32 barrier, u32 bytes) { emulator::barrier_arrive(barrier, bytes, false); }

inline void prefetch_map(const TensorMap& /*map*/) {}

inline void tma_prefetch(const TensorMap& map, Coordinates at) {
  emulator::tma_prefetch({&map, {at.x, at.y, at.z, at.w}, 0});
}

inline void tma_load(u32 to, const TensorMap& map, Coordinates at, u32 barrier) {
  emulator::tma_load({&map, {at.x, at.y, at.z, at.w}, to}, barrier);
}

inline void tma_load_once(u32 to, const TensorMap& map, Coordinates at, u32 barrier) {
  tma_load(to, map, at, barrier);
}

inline void tma_load_multicast(u32 to, const TensorMap& map, Coordinates at, u32 barrier, u16 ranks) {
  emulator::tma_load_multicast({&map, {at.x, at.y, at.z, at.w}, to}, barrier, ranks);
}

inline void tma_load_im2col(u32 to, const TensorMap& map, Coordinates at, u16 offset_w, u16 offset_h,
                            u32 barrier) {
  emulator::tma_load({&map, {at.x, at.y, at.z, at.w}, to, true, {offset_w, offset_h}}, barrier);
}

template <bool kMulticast>
void tma_load_volume(u32 to, const TensorMap& map, Coordinates at, int volume, u16 offset_w, u16 offset_h,
                     u16 offset_d, u32 barrier, u16 ranks) {
  const emulator::TensorCopy copy{&map, {at.x, at.y, at.z, at.w, volume}, to,
                                  true, {offset_w, offset_h, offset_d},   5};
  kMulticast ? emulator::tma_load_multicast(copy, barrier, ranks) : emulator::tma_load(copy, barrier);
}

inline void tma_load_im2col_multicast(u32 to, const TensorMap& map, Coordinates at, u16 offset_w,
                                      u16 offset_h, u32 barrier, u16 ranks) {
  emulator::tma_load_multicast({&map, {at.x, at.y, at.z, at.w}, to, true, {offset_w, offset_h}}, barrier,
                               ranks);
}

inline void tma_store(const TensorMap& map, Coordinates at, u32 from) {
  emulator::tma_store({&map, {at.x, at.y, at.z, at.w}, from});
}

template <int kPending>
void tma_wait_stores() {
  emulator::tma_wait_stores(kPending);
}

inline void store_matrices(u32 row, const u32 (&values)[4]) { emulator::store_matrices(row, values); }

}  // namespace ingot
