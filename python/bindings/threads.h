// Work without the GIL, which Ctrl-C and the interpreter's exit can stop.
#pragma once

#include "base/interrupt.h"
#include "bindings.h"

namespace ingot::python {

// Use it in the place of nanobind's gil_scoped_release. If a signal handler raises meanwhile, the work throws
// Interrupted, with the handler's exception set.
class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  InterruptScope interrupts_;
  PyThreadState* state_;
};

using Unlocked = nb::call_guard<WithoutGil>;

}  // namespace ingot::python
