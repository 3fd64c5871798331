#include "bindings.h"

namespace ingot::python {
[[gnu::weak]] void bind_graph(nanobind::module_&) {}
}  // namespace ingot::python

NB_MODULE(_core, core) { ingot::python::bind_graph(core); }
