#include "memory.h"

#include <algorithm>
#include <cstring>

namespace ingot::emulator {
namespace {

// As on the hardware, an address holds its block's rank in the top byte, and the first KiB is reserved.
constexpr unsigned kRankShift = 24, kFirstAddress = 1024;
constexpr size_t kSpacingBytes = size_t{1} << 20, kMostBlocks = 16;
// Each block's memory lies in the middle of its slot, so that a stray pointer is still seen to be a shared
// one.
alignas(1024) std::array<char, kSpacingBytes * kMostBlocks> slots;

const char* verb(bool is_write) { return is_write ? "writes" : "reads"; }

bool holds(const gpu::Extent& extent, uintptr_t address, size_t bytes) {
  const uint64_t offset = address - extent.address, size = extent.bytes;
  return offset <= size && bytes <= size - offset;
}

[[noreturn]] void refuse_global(uintptr_t address, size_t bytes, bool is_write, const char* what) {
  const gpu::Extent* nearest = nullptr;
  uint64_t least = UINT64_MAX;
  for (const gpu::Extent& extent : cluster.grid.extents) {
    if (holds(extent, address, bytes)) fault("{} writes to a buffer that the launch only reads", what);
    const uint64_t end = extent.address + extent.bytes;
    const uint64_t distance =
        address < extent.address ? extent.address - address : address - std::min(address, end);
    if (distance < least) least = distance, nearest = &extent;
  }
  if (nearest == nullptr) fault("{} {} global memory, and none is allocated", what, verb(is_write));
  fault("{} {} {} bytes out of bounds, at offset {} of a buffer of {} bytes", what, verb(is_write), bytes,
        static_cast<int64_t>(address - nearest->address), nearest->bytes);
}

void check_alignment(const void* address, Bytes bytes, Bytes alignment, bool is_write) {
  if (const Bytes rest = reinterpret_cast<uintptr_t>(address) & (alignment - 1); rest != 0) {
    fault("{} {} bytes at a misaligned address, {} past a multiple of {}", verb(is_write), bytes, rest,
          alignment);
  }
}

SharedRange checked_range(Block& block, int64_t offset, size_t bytes, const char* what) {
  if (offset < 0 || offset + bytes > cluster.grid.shared_bytes) {
    fault("{} is out of bounds in shared memory: {} bytes at {}, and the block has {}", what, bytes, offset,
          cluster.grid.shared_bytes);
  }
  return {&block, static_cast<unsigned>(offset), static_cast<unsigned>(bytes)};
}

void check_no_copy_in_flight(const SharedRange& range, const Granule& granule, bool is_write,
                             const char* what) {
  if (granule.async_write == 0 && (!is_write || granule.async_reads == 0)) return;
  fault("{} {} shared memory at {} while an asynchronous operation is still {} it; a wait is missing", what,
        verb(is_write), (&granule - range.block->granules.data()) * 16,
        granule.async_write != 0 ? "writing" : "reading");
}

}  // namespace

char* shared_memory_of(unsigned rank) { return slots.data() + rank * kSpacingBytes + kSpacingBytes / 4; }
char* shared_memory() { return this_block().shared; }

void check_global(uintptr_t address, size_t bytes, bool is_write, const char* what) {
  for (const gpu::Extent& extent : cluster.grid.extents) {
    if (!holds(extent, address, bytes) || (is_write && !extent.writable)) continue;
    if ((is_write || !extent.settled) && !this_block().earlier_kernels_done)
      this_block().accessed_early = true;
    return;
  }
  refuse_global(address, bytes, is_write, what);
}

void load_global(void* value, const void* address, Bytes bytes, Bytes alignment) {
  check_global(reinterpret_cast<uintptr_t>(address), bytes, false, "a load");
  check_alignment(address, bytes, alignment, false);
  std::memcpy(value, address, bytes);
}

void store_global(void* address, const void* value, Bytes bytes, Bytes alignment) {
  check_global(reinterpret_cast<uintptr_t>(address), bytes, true, "a store");
  check_alignment(address, bytes, alignment, true);
  std::memcpy(address, value, bytes);
}

void check_access(const void* address, Bytes bytes, Bytes alignment, bool is_write) {
  if (is_on_a_stack(address)) return;
  const Grid& grid = cluster.grid;
  const auto number = reinterpret_cast<uintptr_t>(address);
  const char* what = is_write ? "a store" : "a load";
  if (number - reinterpret_cast<uintptr_t>(slots.data()) < slots.size()) {
    const int64_t offset = static_cast<const char*>(address) - this_block().shared;
    access_shared(checked_range(this_block(), offset, bytes, what), is_write, what);
  } else if (number - reinterpret_cast<uintptr_t>(grid.parameters.data()) >= grid.parameters.size() &&
             !holds(grid.image, number, bytes)) {
    check_global(number, bytes, is_write, what);
  }
  check_alignment(address, bytes, alignment, is_write);
}

unsigned shared_address(const void* pointer) {
  const Block& block = this_block();
  const SharedRange range =
      checked_range(this_block(), static_cast<const char*>(pointer) - block.shared, 0, "a pointer");
  return (block.rank << kRankShift) + kFirstAddress + range.offset;
}

unsigned address_in_block(unsigned address, unsigned rank) {
  if (rank >= cluster.grid.cluster)
    fault("mapa names rank {} in a cluster of {}", rank, cluster.grid.cluster);
  return rank << kRankShift | address % (1U << kRankShift);
}

SharedRange locate(unsigned address, unsigned bytes, unsigned alignment, const char* what,
                   bool may_be_remote) {
  const unsigned rank = address >> kRankShift;
  if (rank >= cluster.grid.cluster || (rank != this_block().rank && !may_be_remote)) {
    fault("{} has the address {:#x}, which is not in this block's shared memory", what, address);
  }
  Block& block = cluster.blocks[rank];
  if (block.alive == 0) fault("{} reaches into block {}, which has exited", what, block.index);
  const int64_t offset = int64_t{address % (1U << kRankShift)} - kFirstAddress;
  if (address % alignment != 0)
    fault("{} is misaligned: shared offset {} is no multiple of {}", what, offset, alignment);
  return checked_range(block, offset, bytes, what);
}

void fence_async_shared() { this_thread().fenced_at = ++this_block().clock; }

void access_shared(const SharedRange& range, bool is_write, const char* what) {
  for (Granule& granule : range.granules()) {
    check_no_copy_in_flight(range, granule, is_write, what);
    if (!is_write) continue;
    granule.written_at = range.block->clock;
    granule.writer = this_thread().index;
  }
}

void begin_async_read(const SharedRange& range, const char* what) {
  for (Granule& granule : range.granules()) {
    check_no_copy_in_flight(range, granule, false, what);
    // The fence may come from the writer, or from the issuer after a barrier.
    const uint32_t fenced_at =
        std::max(range.block->threads[granule.writer].fenced_at, this_thread().fenced_at);
    if (granule.written_at != 0 && granule.written_at >= fenced_at) {
      fault("{} reads shared memory at {} that thread {} wrote with no fence_async_shared since", what,
            range.offset, granule.writer);
    }
    ++granule.async_reads;
  }
}

void end_async_read(const SharedRange& range) {
  for (Granule& granule : range.granules()) --granule.async_reads;
}

void begin_async_write(const SharedRange& range, const char* what) {
  for (Granule& granule : range.granules()) {
    check_no_copy_in_flight(range, granule, true, what);
    granule = {.async_write = 1};
  }
}

void end_async_write(const SharedRange& range) {
  for (Granule& granule : range.granules()) granule.async_write = 0;
}

}  // namespace ingot::emulator
