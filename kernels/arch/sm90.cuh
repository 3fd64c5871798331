// Hopper's asynchronous machinery. Addresses of type u32 lie in the block's own shared memory.
#pragma once

#include "arch/sm80.cuh"
#include "arch/sm90_wgmma.cuh"

namespace ingot {

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// The whole warp calls it, and always the same lane gets true. Under a plain test of the lane's number, the
// compiler wraps every TMA instruction in a loop.
INGOT_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

// Barrier 0 is sync_block's.
INGOT_DEVICE void sync_threads(u32 barrier, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Counts among those `threads`, but does not wait.
INGOT_DEVICE void signal_threads(u32 barrier, u32 threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// A whole warpgroup gives up registers, or takes those that another gave up.
template <int kCount>
INGOT_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
INGOT_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Clusters. A block's rank is its index modulo the cluster's size.

// The halves of a barrier for every thread of the cluster that has not exited. It publishes what precedes a
// fence_barrier_init, and no other stores: that would cost a fence across the whole GPU.
INGOT_DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INGOT_DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

INGOT_DEVICE void sync_cluster() { arrive_in_cluster(), wait_for_cluster(); }

INGOT_DEVICE u32 address_in_block(u32 address, u32 rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
  return remote;
}

// Stores 16 bytes in another block and counts them on its barrier. Both come from address_in_block.
INGOT_DEVICE void send(u32 remote, u32 remote_barrier, float a, float b, float c, float d) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
      :
      : "r"(remote), "r"(remote_barrier), "f"(a), "f"(b), "f"(c), "f"(d)
      : "memory");
}

// Transaction barriers, of 8 bytes each.

INGOT_DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INGOT_DEVICE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

INGOT_DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

INGOT_DEVICE void barrier_arrive_remote(u32 remote_barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(remote_barrier) : "memory");
}

// Arrives, and holds the phase open until this many bytes have landed too.
INGOT_DEVICE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits until the phase of this parity is over. On a fresh barrier, parity 1 is.
INGOT_DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}"
               :
               : "r"(barrier), "r"(parity)
               : "memory");
}

// The tensor memory accelerator. Every map has four axes.

struct Coordinates {
  int x, y, z, w;  // innermost first
};

INGOT_DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

// Into L2.
INGOT_DEVICE void tma_prefetch(const TensorMap& map, Coordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               :
               : "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w));
}

INGOT_DEVICE void prefetch_bytes(const void* first, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(bytes));
}

INGOT_DEVICE void tma_load(u32 to, const TensorMap& map, Coordinates at, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];"
      :
      : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier)
      : "memory");
}

// For what is not read again soon: L2 gives it up before anything else.
INGOT_DEVICE void tma_load_once(u32 to, const TensorMap& map, Coordinates at, u32 barrier) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
      " cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], policy;}"
      :
      : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier)
      : "memory");
}

// To the same address and barrier in each block whose rank's bit is set.
INGOT_DEVICE void tma_load_multicast(u32 to, const TensorMap& map, Coordinates at, u32 barrier, u16 ranks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
      :
      : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(ranks)
      : "memory");
}

// `at` is {channel, column, row, image} of the first pixel's window; the offsets pick one tap in each window.
INGOT_DEVICE void tma_load_im2col(u32 to, const TensorMap& map, Coordinates at, u16 offset_w, u16 offset_h,
                                  u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};"
      :
      : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(offset_w),
        "h"(offset_h)
      : "memory");
}

INGOT_DEVICE void tma_load_im2col_multicast(u32 to, const TensorMap& map, Coordinates at, u16 offset_w,
                                            u16 offset_h, u32 barrier, u16 ranks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8}, %9;"
      :
      : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier), "h"(offset_w),
        "h"(offset_h), "h"(ranks)
      : "memory");
}

// The same for volumes, where at.w is the plane. `ranks` counts only with kMulticast.
template <bool kMulticast>
INGOT_DEVICE void tma_load_volume(u32 to, const TensorMap& map, Coordinates at, int volume, u16 offset_w,
                                  u16 offset_h, u16 offset_d, u32 barrier, u16 ranks) {
#define INGOT_LOAD_VOLUME(suffix, last)                                                                     \
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes" suffix  \
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], {%8, %9, %10}" last ";"                            \
               :                                                                                            \
               : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(volume), "r"(barrier), \
                 "h"(offset_w), "h"(offset_h), "h"(offset_d), "h"(ranks)                                    \
               : "memory")
  if constexpr (kMulticast) {
    INGOT_LOAD_VOLUME(".multicast::cluster", ", %11");
  } else {
    INGOT_LOAD_VOLUME("", "");
  }
#undef INGOT_LOAD_VOLUME
}

// Each thread that wrote shared memory needs this before TMA or wgmma reads it.
INGOT_DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// One store, as a group of its own for tma_wait_stores.
INGOT_DEVICE void tma_store(const TensorMap& map, Coordinates at, u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
      "cp.async.bulk.commit_group;"
      :
      : "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from)
      : "memory");
}

// Waits until all but this thread's latest kPending stores have read their shared memory.
template <int kPending>
INGOT_DEVICE void tma_wait_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// The reverse of load_matrices.
INGOT_DEVICE void store_matrices(u32 row, const u32 (&values)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row), "r"(values[0]), "r"(values[1]), "r"(values[2]), "r"(values[3])
               : "memory");
}

}  // namespace ingot
