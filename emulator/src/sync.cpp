// Every way in which threads wait for each other.
#include <cstring>
#include <utility>

#include "memory.h"

namespace ingot::emulator {
namespace {

constexpr int64_t kMostCount = (1 << 20) - 1;  // of an mbarrier's arrivals, and of its bytes

void complete(Warp& warp) {
  if (warp.action != nullptr) warp.action(warp);
  warp.operands = {};
  warp.needs_all_lanes = false;
  wake(warp.waiters);
}

size_t alive_in_cluster() {
  size_t alive = 0;
  for (const Block& block : cluster.blocks) alive += block.alive;
  return alive;
}

void advance_cluster() {
  if (cluster.arrivals < alive_in_cluster()) return;
  cluster.arrivals = 0;
  ++cluster.phase;
  wake(cluster.in_cluster_sync);
}

// At a named barrier. True for the last thread, which wakes the others.
bool arrive_at(unsigned barrier, unsigned threads, const char* instruction) {
  Block& block = this_block();
  if (barrier >= block.named_barriers.size() || threads == 0 || threads % 32 != 0)
    fault("{}({}, {}) needs a barrier below 16 and whole warps", instruction, barrier, threads);
  if (barrier == 0) block.counts_all_threads = false;
  converge(instruction);
  if (block.named_barriers[barrier].size() + block.signals[barrier] + 1 < threads) return false;
  block.signals[barrier] = 0;
  wake(block.named_barriers[barrier]);
  return true;
}

// True if that ended the phase.
bool advance(Barrier& barrier) {
  if (barrier.missing_arrivals != 0 || barrier.missing_bytes != 0) return false;
  barrier.missing_arrivals = barrier.arrivals;
  barrier.parity ^= 1;
  wake(barrier.waiters);
  return true;
}

Barrier& barrier_at(unsigned address, bool may_be_remote) {
  const SharedRange range = locate(address, 8, 8, "a barrier", may_be_remote);
  return barrier_at(*range.block, range.offset);
}

}  // namespace

void join_lanes(Warp& warp, unsigned lane, const char* instruction, void* operand, Warp::Action action) {
  if (!warp.waiters.empty() && warp.instruction != instruction &&
      std::strcmp(warp.instruction, instruction) != 0) {
    fault("executes {} while other lanes of its warp are in {}", instruction, warp.instruction);
  }
  warp.instruction = instruction;
  warp.action = action;
  warp.operands[lane] = operand;
  if (warp.waiters.size() + 1 == warp.alive) {
    complete(warp);
  } else {
    wait_in(warp.waiters, instruction);
  }
}

void collective(const char* instruction, void* operand, Warp::Action action) {
  join_lanes(this_warp(), this_thread().index % 32, instruction, operand, action);
}

void whole_collective(const char* instruction, void* operand, Warp::Action action) {
  if (this_warp().alive != 32) fault("executes {} with only {} lanes", instruction, this_warp().alive);
  this_warp().needs_all_lanes = true;
  collective(instruction, operand, action);
}

void aligned_collective(const char* instruction, void* operand, Warp::Action action) {
  if (cluster.grid.amd != nullptr) fault("executes {}, which only NVIDIA's GPUs have", instruction);
  whole_collective(instruction, operand, action);
}

void release_waiters() {
  Warp& warp = this_warp();
  if (!warp.waiters.empty()) {
    if (warp.needs_all_lanes) fault("exits while other lanes of its warp are in {}", warp.instruction);
    if (warp.waiters.size() == warp.alive) complete(warp);
  }
  Block& block = this_block();
  if (!block.waves.empty()) {
    Warp& wave = block.waves[this_thread().index / 64];
    if (!wave.waiters.empty()) fault("exits while other lanes of its wave are in {}", wave.instruction);
    --wave.alive;
  }
  if (block.counts_all_threads && block.named_barriers[0].size() == block.alive)
    wake(block.named_barriers[0]);
  if (this_thread().cluster_phase) fault("exits between arrive_in_cluster and wait_for_cluster");
  advance_cluster();
}

void sync_warp() { collective("sync_warp", nullptr, nullptr); }
void converge(const char* instruction) { aligned_collective(instruction, nullptr, nullptr); }

void sync_block() {
  Block& block = this_block();
  block.counts_all_threads = true;
  Waiters& waiters = block.named_barriers[0];
  waiters.size() + 1 >= block.alive ? wake(waiters) : wait_in(waiters, "sync_block");
}

void sync_threads(unsigned barrier, unsigned threads) {
  if (!arrive_at(barrier, threads, "sync_threads"))
    wait_in(this_block().named_barriers[barrier], "sync_threads");
}

void signal_threads(unsigned barrier, unsigned threads) {
  if (!arrive_at(barrier, threads, "signal_threads")) ++this_block().signals[barrier];
}

void arrive_in_cluster() {
  if (this_thread().cluster_phase) fault("arrives in its cluster twice without wait_for_cluster");
  this_thread().cluster_phase = cluster.phase;
  ++cluster.arrivals;
  advance_cluster();
}

void wait_for_cluster() {
  const std::optional<unsigned> phase = std::exchange(this_thread().cluster_phase, std::nullopt);
  if (!phase) fault("waits for its cluster without arrive_in_cluster");
  if (*phase == cluster.phase) wait_in(cluster.in_cluster_sync, "wait_for_cluster");
}

Barrier& barrier_at(Block& block, unsigned offset) {
  const auto found = block.barriers.find(offset);
  if (found == block.barriers.end())
    fault("uses the barrier at {} of block {} before barrier_init", offset, block.index);
  return found->second;
}

void barrier_init(unsigned barrier, unsigned arrivals) {
  if (arrivals == 0 || arrivals > kMostCount) fault("barrier_init with {} arrivals", arrivals);
  const SharedRange range = locate(barrier, 8, 8, "a barrier");
  if (range.block->barriers.contains(range.offset))
    fault("initialises the barrier at {} twice", range.offset);
  range.block->barriers[range.offset] = {range.offset, arrivals, arrivals};
}

void barrier_arrive(unsigned barrier, unsigned bytes, bool may_be_remote) {
  Barrier& state = barrier_at(barrier, may_be_remote);
  if (state.missing_arrivals == 0) {
    fault("arrives on the barrier at {}, whose phase has had all its {} arrivals", state.offset,
          state.arrivals);
  }
  state.missing_bytes += bytes;
  if (state.missing_bytes > kMostCount)
    fault("the barrier at {} expects {} bytes", state.offset, state.missing_bytes);
  --state.missing_arrivals;
  advance(state);
}

void barrier_wait(unsigned barrier, unsigned parity) {
  Barrier& state = barrier_at(barrier, false);
  if (parity > 1) fault("barrier_wait with parity {}", parity);
  this_thread().waiting_for = &state;
  // A thread that sleeps through two phases misses its own, as on the hardware.
  while (state.parity == parity) wait_in(state.waiters, "barrier_wait");
  this_thread().waiting_for = nullptr;
}

bool land_copies() {
  for (Block& block : cluster.blocks) {
    for (auto& [offset, barrier] : block.barriers) {
      if (barrier.waiters.empty() || barrier.missing_arrivals != 0 || barrier.copies.empty()) continue;
      do {
        barrier.missing_bytes -= barrier.copies.front().first;
        barrier.copies.front().second();
        barrier.copies.pop_front();
      } while (!advance(barrier) && !barrier.copies.empty());
      return true;
    }
  }
  return false;
}

void send(unsigned remote, unsigned remote_barrier, const float* four) {
  const SharedRange to = locate(remote, 16, 16, "st.async", true);
  const SharedRange barrier = locate(remote_barrier, 8, 8, "a barrier", true);
  if (to.block != barrier.block) fault("st.async has its address and its barrier in different blocks");
  begin_async_write(to, "st.async");
  barrier_at(*to.block, barrier.offset)
      .copies.emplace_back(16, [to, values = std::array{four[0], four[1], four[2], four[3]}] {
        std::memcpy(to.data(), values.data(), sizeof(values));
        end_async_write(to);
      });
}

}  // namespace ingot::emulator
