// Checks on global and shared memory. `what` begins a message: "a TMA load".
#pragma once

#include "cluster.h"

namespace ingot::emulator {

char* shared_memory_of(unsigned rank);
void check_global(uintptr_t address, size_t bytes, bool is_write, const char* what);

// Bytes in a block's shared memory.
struct SharedRange {
  Block* block;
  unsigned offset, bytes;

  char* data() const { return block->shared + offset; }
  std::span<Granule> granules() const {
    return {block->granules.data() + offset / 16, (offset + bytes + 15) / 16 - offset / 16};
  }
};

// From an address as instructions take it.
SharedRange locate(unsigned address, unsigned bytes, unsigned alignment, const char* what,
                   bool may_be_remote = false);
// Swizzling works on address bits: the index of the 128-byte line flips that of the 16 bytes in a span.
inline unsigned swizzle(unsigned address, unsigned span) {
  return span == 0 ? address : address ^ (address >> 7 & (span / 16 - 1)) << 4;
}

// An access by the current thread.
void access_shared(const SharedRange& range, bool is_write, const char* what);
// An asynchronous access owns its memory from when it is issued to when it completes.
void begin_async_read(const SharedRange& range, const char* what);
void end_async_read(const SharedRange& range);
void begin_async_write(const SharedRange& range, const char* what);
void end_async_write(const SharedRange& range);

}  // namespace ingot::emulator
