// Hand-written kernels for the tests of the emulator and the runtime.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/format.h"
#include "plan/plan.h"

namespace ingot::testing {

// `body` sees a `p` with these members.
inline plan::Kernel make_kernel(const std::string& members, const std::string& body, int threads = 32,
                                int shared_bytes = 0, int cluster = 1) {
  const std::string source = formatted(
      "#include \"arch/sm90.cuh\"\nusing namespace ingot;\nstruct Params {{ {} }};\n"
      "INGOT_KERNEL({}, 1) planted(INGOT_PARAMS Params p) {{ const u32 t = thread_index(); {} }}\n",
      members, threads, body);
  return {"planted", source, "", threads, shared_bytes, cluster};
}

// The message of the Error that `action` throws.
template <class Action>
std::string failure_of(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace ingot::testing
