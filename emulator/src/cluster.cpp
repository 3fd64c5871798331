#include "cluster.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <utility>

#include "base/interrupt.h"
#include "memory.h"

namespace ingot::emulator {

Cluster cluster;

namespace {

Fiber scheduler;
std::string failure;
alignas(64) std::array<std::byte, 32768> parameters;

void check_finished(const Block& block) {
  for (const Thread& thread : block.threads) {
    if (!thread.stores.empty())
      fault("the block exits while a TMA store of thread {} still reads its memory", thread.index);
  }
  for (const auto& [offset, barrier] : block.barriers) {
    if (!barrier.copies.empty())
      fault("the block exits while a copy for its barrier at {} is in flight", offset);
  }
  for (const Warp& warp : block.warps) {
    if (!warp.open_group.empty() || !warp.groups.empty())
      fault("warp {} exits with a wgmma in flight", warp.index);
    const size_t first = size_t{warp.index} / 4 * 4;
    const bool whole = first + 4 <= block.warps.size() || warp.multiplications == 0;
    if (!whole || warp.multiplications != block.warps[first].multiplications) {
      fault("warp {} did not issue the same wgmma as all of its warpgroup", warp.index);
    }
  }
  if (block.accessed_early && cluster.grid.dependent) {
    fault("the block touches more than weights, but never calls wait_for_earlier_kernels");
  }
}

void thread_body() {
  Thread& thread = this_thread();
  try {
    cluster.grid.entry(cluster.grid.parameters.data());
    thread.exited = true;
    --this_warp().alive;
    if (--this_block().alive == 0) check_finished(this_block());
    release_waiters();
  } catch (const std::exception& error) {
    forget_unwound_frames(size_t{thread.block->rank} * cluster.grid.threads + thread.index);
    failure = formatted("block {}, thread {}: {}", thread.block->index, thread.index, error.what());
  }
  thread.fiber.switch_to(scheduler);
}

std::string describe_wait(const Thread& thread) {
  const Barrier* barrier = thread.waiting_for;
  if (barrier == nullptr) return thread.waiting_in;
  return formatted("barrier_wait on the barrier at {}, whose phase {} lacks {} of {} arrivals and {} bytes",
                   barrier->offset, barrier->parity, barrier->missing_arrivals, barrier->arrivals,
                   barrier->missing_bytes);
}

std::string describe_deadlock() {
  std::vector<std::string> runs;
  for (const Block& block : cluster.blocks) {
    for (size_t first = 0, end = 1; first < block.threads.size(); first = end++) {
      if (block.threads[first].exited) continue;
      const std::string wait = describe_wait(block.threads[first]);
      while (end < block.threads.size() && !block.threads[end].exited &&
             describe_wait(block.threads[end]) == wait)
        ++end;
      runs.push_back(formatted("block {}, threads {} to {}: in {}", block.index, first, end - 1, wait));
    }
  }
  return "deadlock\n  " + join(runs, "\n  ");
}

void reset_block(Block& block, unsigned index, unsigned rank) {
  const Grid& grid = cluster.grid;
  block.index = index;
  block.rank = rank;
  block.alive = grid.threads;
  block.threads.assign(grid.threads, {});
  block.warps.assign((grid.threads + 31) / 32, {});
  block.waves.assign(grid.amd != nullptr ? (grid.threads + 63) / 64 : 0, {});
  block.shared = shared_memory_of(rank);
  std::memset(block.shared, 0xFF, grid.shared_bytes);
  block.granules.assign((grid.shared_bytes + 15) / 16, {});
  block.named_barriers = {}, block.signals = {};
  block.barriers.clear();
  block.earlier_kernels_done = block.accessed_early = false;
  for (unsigned i = 0; i < grid.threads; ++i) {
    Thread& thread = block.threads[i];
    thread.block = &block;
    thread.index = i;
    thread.fiber.start(stack_for(size_t{rank} * grid.threads + i), thread_body);
    block.warps[i / 32].index = i / 32;
    ++block.warps[i / 32].alive;
    if (grid.amd != nullptr) ++block.waves[i / 64].alive;
    cluster.ready.push_back(&thread);
  }
}

bool finish_earlier_kernels() {
  if (cluster.before_earlier_kernels.empty()) return false;
  for (const Thread* thread : cluster.before_earlier_kernels) {
    Block& block = *thread->block;
    if (block.accessed_early)
      fault("block {} touches more than weights before wait_for_earlier_kernels", block.index);
    block.earlier_kernels_done = true;
  }
  wake(cluster.before_earlier_kernels);
  return true;
}

void run_cluster(unsigned index) {
  cluster.ready.clear();
  cluster.in_cluster_sync.clear();
  cluster.arrivals = 0;
  cluster.before_earlier_kernels.clear();
  for (unsigned rank = 0; rank < cluster.grid.cluster; ++rank) {
    reset_block(cluster.blocks[rank], index * cluster.grid.cluster + rank, rank);
  }
  // A missing barrier may show in only one order.
  if (index % 2 == 0) std::reverse(cluster.ready.begin(), cluster.ready.end());
  do {
    while (!cluster.ready.empty()) {
      cluster.current = cluster.ready.back();
      cluster.ready.pop_back();
      scheduler.switch_to(cluster.current->fiber);
      if (!failure.empty()) throw Error(ErrorKind::Device, std::exchange(failure, ""));
    }
  } while (land_copies() || finish_earlier_kernels());
  const auto is_alive = [](const Block& block) { return block.alive > 0; };
  if (std::any_of(cluster.blocks.begin(), cluster.blocks.end(), is_alive)) fault("{}", describe_deadlock());
}

}  // namespace

void run_grid(const Grid& grid) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (const size_t limit = grid.amd != nullptr ? 3840 : 32764; grid.parameters.size() > limit)
    fault("its parameters have {} bytes, and the limit is {}", grid.parameters.size(), limit);
  std::copy(grid.parameters.begin(), grid.parameters.end(), parameters.begin());
  cluster.grid = grid;
  cluster.grid.parameters = {parameters.data(), grid.parameters.size()};
  cluster.blocks.resize(grid.cluster);
  bool waited = false;
  // Backwards, since a part that needed an earlier one would pass in the order of the graph.
  for (cluster.part = grid.parts; cluster.part-- > 0;) {
    for (unsigned index = 0; index < grid.blocks / grid.cluster; ++index) {
      check_interrupt();
      run_cluster(index);
      for (const Block& block : cluster.blocks) waited = waited || block.earlier_kernels_done;
    }
  }
  if (grid.dependent && !waited)
    fault("it is launched as dependent, but never calls wait_for_earlier_kernels");
}

void wait_in(Waiters& waiters, const char* instruction) {
  Thread& thread = this_thread();
  thread.waiting_in = instruction;
  waiters.push_back(&thread);
  thread.fiber.switch_to(scheduler);
}

// The latest to be woken run first, so that one warp gets as far ahead of the others as it can.
void wake(Waiters& waiters) {
  cluster.ready.insert(cluster.ready.end(), waiters.rbegin(), waiters.rend());
  waiters.clear();
}

unsigned thread_index() { return this_thread().index; }
unsigned block_index() { return this_block().index; }
unsigned block_count() { return cluster.grid.blocks; }
unsigned part_index() { return cluster.part; }
void divide_by_zero() { fault("divides an integer by zero"); }

void wait_for_earlier_kernels() {
  if (!this_block().earlier_kernels_done) wait_in(cluster.before_earlier_kernels, "wait_for_earlier_kernels");
}

}  // namespace ingot::emulator
