// Follows a kernel's source: its entry for the emulator, and the hooks that check its plain memory accesses.
//
// Kernels are compiled with the instrumentation of two sanitizers, which calls the functions below, but are
// not linked to their runtimes.
#pragma once

#include "machine.h"

namespace ingot::emulator {

template <class Params>
constexpr Bytes parameter_bytes(void (* /*kernel*/)(Params)) {
  return sizeof(Params);
}

template <class Params>
void call(void (*kernel)(Params), const void* parameters) {
  kernel(*static_cast<const Params*>(parameters));
}

}  // namespace ingot::emulator

#define INGOT_ENTRY(kernel)                                                                  \
  extern "C" const auto emulated_parameter_bytes = ingot::emulator::parameter_bytes(kernel); \
  extern "C" void emulated_entry(const void* parameters) { ingot::emulator::call(kernel, parameters); }

// NOLINTBEGIN(bugprone-reserved-identifier)
#define INGOT_HOOK extern "C" __attribute__((no_sanitize("thread"))) void
#define INGOT_ACCESS_HOOKS(kind, bytes, alignment)              \
  INGOT_HOOK __tsan_##kind##read##bytes(void* at) {             \
    ingot::emulator::check_access(at, bytes, alignment, false); \
  }                                                             \
  INGOT_HOOK __tsan_##kind##write##bytes(void* at) {            \
    ingot::emulator::check_access(at, bytes, alignment, true);  \
  }

INGOT_ACCESS_HOOKS(, 1, 1)
INGOT_ACCESS_HOOKS(, 2, 2)
INGOT_ACCESS_HOOKS(, 4, 4)
INGOT_ACCESS_HOOKS(, 8, 8)
INGOT_ACCESS_HOOKS(, 16, 8)
INGOT_ACCESS_HOOKS(unaligned_, 2, 1)
INGOT_ACCESS_HOOKS(unaligned_, 4, 1)
INGOT_ACCESS_HOOKS(unaligned_, 8, 1)
INGOT_ACCESS_HOOKS(unaligned_, 16, 1)
INGOT_HOOK __tsan_read_range(void* at, long bytes) { ingot::emulator::check_access(at, bytes, 1, false); }
INGOT_HOOK __tsan_write_range(void* at, long bytes) { ingot::emulator::check_access(at, bytes, 1, true); }
INGOT_HOOK __tsan_init() {}
INGOT_HOOK __tsan_func_entry(void* /*caller*/) {}
INGOT_HOOK __tsan_func_exit(void* /*unused*/) {}
INGOT_HOOK __ubsan_handle_divrem_overflow(void* /*where*/, void* /*a*/, void* /*b*/) {
  ingot::emulator::divide_by_zero();
}

// Clang leaves whole-struct copies to the sanitizer's runtime.
#define INGOT_COPY_HOOK(name)                                   \
  INGOT_HOOK* __tsan_##name(void* to, void* from, long bytes) { \
    __tsan_read_range(from, bytes);                             \
    __tsan_write_range(to, bytes);                              \
    return __builtin_memmove(to, from, bytes);                  \
  }
INGOT_COPY_HOOK(memcpy)
INGOT_COPY_HOOK(memmove)
INGOT_HOOK* __tsan_memset(void* to, int byte, long bytes) {
  __tsan_write_range(to, bytes);
  return __builtin_memset(to, byte, bytes);
}
// NOLINTEND(bugprone-reserved-identifier)
