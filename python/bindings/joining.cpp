// ingot._core.joining: which requests `ingot serve` can put in one run.
#include "analysis/joining.h"

#include "bindings.h"
#include "runtime/engine.h"

namespace ingot::python {

void bind_joining(nb::module_& core) {
  using analysis::JoinedPort;
  using analysis::Joining;
  nb::module_ module = core.def_submodule("joining");
  nb::class_<JoinedPort>(module, "JoinedPort")
      .def_ro("axis", &JoinedPort::axis)
      .def_ro("is_packed", &JoinedPort::is_packed)
      .def_ro("padded", &JoinedPort::padded);
  nb::class_<Joining>(module, "Joining")
      .def_ro("refusal", &Joining::refusal)
      .def_ro("batch", &Joining::batch)
      .def_ro("most_rows", &Joining::most_rows)
      .def_ro("inputs", &Joining::inputs)
      .def_ro("outputs", &Joining::outputs)
      .def_ro("tokens", &Joining::tokens)
      .def_ro("offsets", &Joining::offsets)
      .def_ro("length", &Joining::length)
      .def_ro("mask", &Joining::mask)
      .def_ro("padding_refusal", &Joining::padding_refusal);
  module.def("plan", [](const runtime::Engine& engine, bool assumes_independence) {
    return analysis::plan_joining(ir::deserialize(engine.plan().graph), assumes_independence);
  });
}

}  // namespace ingot::python
