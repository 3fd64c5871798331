// The state of the one cluster that is running. Clusters run one after another, and their threads as fibers.
//
// The schedule is the least forgiving that is legal: a thread runs until it must wait, and asynchronous work
// completes only when no thread can go on without it.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "../include/machine.h"
#include "base/format.h"
#include "fiber.h"
#include "gpu/device.h"
#include "target/target.h"

namespace ingot::emulator {

struct Block;
struct Thread;
struct Barrier;
using Waiters = std::vector<Thread*>;
using Deferred = std::function<void()>;

struct Thread {
  Fiber fiber;
  Block* block = nullptr;
  unsigned index = 0;
  bool exited = false;
  std::optional<unsigned> cluster_phase;              // between its arrival and its wait
  const char* waiting_in = "";                        // the instruction
  const Barrier* waiting_for = nullptr;               // in barrier_wait
  uint32_t fenced_at = 0;                             // Block::clock at its latest proxy fence
  std::vector<Deferred> stores;                       // TMA stores in flight, the oldest first
  std::vector<std::pair<unsigned, Deferred>> copies;  // cp.async in flight, with their groups' numbers
  unsigned committed_groups = 0;
};

// Or a wave, of twice the lanes.
struct Warp {
  // An instruction that the lanes execute together. It runs once, when the last of them has arrived.
  using Action = void (*)(Warp&);

  unsigned index = 0, alive = 0;
  Waiters waiters;
  const char* instruction = "";
  Action action = nullptr;
  bool needs_all_lanes = false;
  std::array<void*, 64> operands{};  // null for a lane that is not there

  bool fenced = false;
  int64_t multiplications = 0;
  std::vector<Deferred> open_group;
  std::vector<std::vector<Deferred>> groups;  // committed and in flight, the oldest first
};

// An mbarrier.
struct Barrier {
  unsigned offset = 0, arrivals = 0, missing_arrivals = 0, parity = 0;
  int64_t missing_bytes = 0;
  Waiters waiters;
  std::deque<std::pair<int64_t, Deferred>> copies;  // in flight, with their bytes
};

// What is known of 16 bytes of shared memory.
struct Granule {
  uint32_t written_at = 0;  // Block::clock when a thread last stored here; 0 after an asynchronous write
  uint16_t writer = 0;
  uint16_t async_reads : 15 = 0, async_write : 1 = 0;  // in flight
};

struct Block {
  unsigned index = 0, rank = 0, alive = 0;
  std::vector<Thread> threads;
  std::vector<Warp> warps, waves;  // only AMD's GPUs have waves, whose halves are warps
  char* shared = nullptr;
  std::vector<Granule> granules;
  uint32_t clock = 1;  // advances with each proxy fence
  std::array<Waiters, 16> named_barriers;
  std::array<size_t, 16> signals{};      // the threads that have arrived at each and gone on
  bool counts_all_threads = false;       // barrier 0 is in use by sync_block
  std::map<unsigned, Barrier> barriers;  // by offset
  bool earlier_kernels_done = false;
  bool accessed_early = false;  // it touched more than weights before that
};

struct Grid {
  void (*entry)(const void*) = nullptr;
  gpu::Extent image;  // the kernel's code and constants
  unsigned threads = 0, shared_bytes = 0, cluster = 1;
  unsigned blocks = 0;
  std::span<const std::byte> parameters;
  std::span<const gpu::Extent> extents;
  bool dependent = false;
  unsigned parts = 1;         // along y
  const Card* amd = nullptr;  // or else an H100
};

struct Cluster {
  Grid grid;
  std::vector<Block> blocks;
  Waiters ready, in_cluster_sync, before_earlier_kernels;
  unsigned phase = 0, arrivals = 0;  // of the cluster's barrier
  Thread* current = nullptr;
  unsigned part = 0;
};

// One grid runs at a time in a process.
extern Cluster cluster;
void run_grid(const Grid& grid);

inline Thread& this_thread() { return *cluster.current; }
inline Block& this_block() { return *cluster.current->block; }
inline Warp& this_warp() { return this_block().warps[this_thread().index / 32]; }

// Suspends the current thread until `waiters` is woken.
void wait_in(Waiters& waiters, const char* instruction);
void wake(Waiters& waiters);
// Brings the lanes together. `operand` is this lane's entry in Warp::operands.
void join_lanes(Warp& warp, unsigned lane, const char* instruction, void* operand, Warp::Action action);
// Those of the current warp.
void collective(const char* instruction, void* operand, Warp::Action action);
// The same for an instruction that needs all 32 lanes.
void whole_collective(const char* instruction, void* operand, Warp::Action action);
// The same for one that only NVIDIA's GPUs have.
void aligned_collective(const char* instruction, void* operand, Warp::Action action);
// After a thread has exited: lets those go on that no longer need to wait for it.
void release_waiters();
// Lands the copies that one waited-for barrier needs. False if there is no such barrier.
bool land_copies();
Barrier& barrier_at(Block& block, unsigned offset);

// The scheduler puts kernel, block and thread before the message.
template <class... Args>
[[noreturn]] void fault(detail::Pattern<Args...> pattern, const Args&... arguments) {
  fail<Args...>(ErrorKind::Device, pattern, arguments...);
}

// A lane's operand for `exchange`.
struct Shuffle {
  uint64_t value, result;
  unsigned from_lane;
};
void exchange(Warp& warp);

}  // namespace ingot::emulator
