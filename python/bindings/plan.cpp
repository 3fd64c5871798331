// What Python can read of a compiled model, as tuples and dictionaries.

#include "analysis/joining.h"
#include "bindings.h"
#include "runtime/loaded_plan.h"
#include "runtime/signature.h"

namespace ingot::python {
namespace {

using plan::Plan;

auto describe(const std::vector<plan::Port>& ports) {
  const auto shown = [](const Size& x) {
    return x.is_constant() ? nb::cast(x.constant()) : nb::cast(to_string(x));
  };
  return transformed(ports, [&](const plan::Port& port) {
    return nb::make_tuple(port.name, to_string(port.dtype),
                          nb::tuple(nb::cast(transformed(port.shape, shown))));
  });
}

// The launches at these sizes, each as a dictionary.
nb::list launches_at(const Plan& plan, const std::map<std::string, int64_t>& sizes) {
  SymbolValues symbols = runtime::largest_symbols(plan);
  for (const auto& [name, size] : sizes) symbols[name] = size;
  const auto count = [&](const Size& size) -> int64_t {
    try {
      return size.evaluate(symbols);
    } catch (const Error&) {
      return 0;  // beyond 64 bits, so unknown
    }
  };
  nb::list described;
  for (size_t i = 0; i < plan.run.size(); ++i) {
    const plan::Launch& launch = plan.run[i];
    if (!runtime::is_active(launch, symbols)) continue;
    const plan::Kernel& kernel = plan.kernels[launch.kernel];
    nb::dict fields;
    fields["index"] = i;
    fields["kernel"] = launch.kernel;
    fields["name"] = kernel.name;
    fields["layers"] = launch.layers;
    fields["summary"] = launch.summary;
    fields["grid"] = runtime::evaluate({launch.grid.begin(), launch.grid.end()}, symbols);
    fields["threads"] = kernel.threads;
    fields["shared_bytes"] = kernel.shared_bytes;
    fields["spilled_bytes"] = kernel.spilled_bytes;
    fields["config"] = nb::dict();
    for (const auto& [name, value] : kernel.config) fields["config"][name.c_str()] = value;
    fields["arithmetic"] = launch.arithmetic.empty() ? nb::none() : nb::cast(launch.arithmetic);
    fields["operations"] = count(launch.operations);
    fields["bytes"] = count(launch.traffic);
    fields["reads"] = launch.reads;
    fields["writes"] = launch.writes;
    described.append(fields);
  }
  return described;
}

std::string kernel_source(const Plan& plan, size_t kernel) { return plan.kernels.at(kernel).source; }

// By buffer: its offset and bytes.
nb::dict arena_buffers(const Plan& plan) {
  nb::dict places;
  const std::vector<plan::Buffer>& buffers = plan.buffers;
  for (size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i].storage == plan::Storage::Arena && buffers[i].bytes > 0)
      places[nb::cast(i)] = nb::make_tuple(buffers[i].offset, buffers[i].bytes);
  }
  return places;
}

nb::tuple port_buffers(const Plan& plan) {
  const auto buffer = std::mem_fn(&plan::Port::buffer);
  return nb::make_tuple(transformed(plan.inputs, buffer), transformed(plan.outputs, buffer));
}

nb::list weights(const Plan& plan) {
  nb::list described;
  for (const plan::Weight& weight : plan.weights) {
    if (weight.swappable)
      described.append(nb::make_tuple(weight.names, to_string(weight.dtype), weight.shape));
  }
  return described;
}

nb::dict dims(const Plan& plan) {
  nb::dict ranges;
  for (const Symbol& symbol : plan.symbols)
    ranges[symbol.name.c_str()] = nb::make_tuple(symbol.min, symbol.max);
  return ranges;
}

nb::tuple memory(const Plan& plan) {
  return nb::make_tuple(plan.persistent_bytes, plan.arena_bytes, plan.peak_live_bytes, plan.scratch_bytes,
                        plan.state_bytes);
}

std::vector<std::vector<int64_t>> input_shapes(const Plan& plan,
                                               const std::map<std::string, int64_t>& values) {
  const SymbolValues symbols(values.begin(), values.end());
  return transformed(plan.inputs,
                     [&](const plan::Port& port) { return runtime::evaluate(port.shape, symbols); });
}

// Which requests `ingot serve` can put in one run.
nb::dict joining(const Plan& plan, bool assumes_independence) {
  const analysis::Joining found = analysis::plan_joining(ir::deserialize(plan.graph), assumes_independence);
  const auto axes = [](const std::vector<analysis::JoinedPort>& ports) {
    return transformed(
        ports, [](const auto& port) { return nb::make_tuple(port.axis, port.is_packed, port.padded); });
  };
  nb::dict fields;
  fields["refusal"] = found.refusal;
  fields["dim"] = found.batch;
  fields["most_rows"] = found.most_rows;
  fields["inputs"] = axes(found.inputs);
  fields["outputs"] = axes(found.outputs);
  fields["tokens"] = found.tokens;
  fields["offsets"] = found.offsets;
  fields["length"] = found.length;
  fields["mask"] = found.mask;
  fields["padding_refusal"] = found.padding_refusal;
  return fields;
}

}  // namespace

void bind_plan(nb::module_& core) {
  nb::class_<Plan>(core, "Plan")
      .def_ro("target", &Plan::target)
      .def_ro("entry", &Plan::entry)
      .def_prop_ro("states",
                   [](const Plan& self) {
                     return describe(transformed(self.states, [](const plan::State& each) {
                       return plan::Port{each.name, each.dtype, each.shape};
                     }));
                   })
      .def_ro("metadata", &Plan::metadata)
      .def_ro("graph_text", &Plan::graph_text)
      .def_prop_ro("inputs", [](const Plan& self) { return describe(self.inputs); })
      .def_prop_ro("outputs", [](const Plan& self) { return describe(self.outputs); })
      .def("launches_at", &launches_at)
      .def("kernel_source", &kernel_source)
      .def_prop_ro("arena_buffers", &arena_buffers)
      .def_prop_ro("port_buffers", &port_buffers)
      .def_prop_ro("weights", &weights)
      .def_prop_ro("dims", &dims)
      .def_prop_ro("guards",
                   [](const Plan& self) { return transformed(self.guards, std::mem_fn(&Guard::text)); })
      .def_prop_ro("memory", &memory)
      .def("joining", &joining)
      .def("input_shapes", &input_shapes);
}

}  // namespace ingot::python
