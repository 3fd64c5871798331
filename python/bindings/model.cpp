#include <bit>

#include "base/format.h"
#include "compiler/api.h"
#include "runtime/generator.h"
#include "runtime/layout.h"
#include "tensor.h"
#include "threads.h"
#include "torch_tensor.h"

namespace ingot::python {
namespace {

using runtime::Engine;

// A call whose inputs have passed their checks. Python allocates the outputs before the second half.
struct Call {
  Engine& engine;
  Borrowed inputs;
  SymbolValues symbols;
};

Call begin_call(Engine& engine, const nb::list& tensors) {
  Call call{engine, borrow(engine, tensors, false)};
  call.symbols = engine.check_inputs(call.inputs.views);
  return call;
}

auto output_shapes(const Call& call) {
  return transformed(call.engine.plan().outputs,
                     [&](const plan::Port& port) { return runtime::evaluate(port.shape, call.symbols); });
}

void run(const Call& call, const nb::list& tensors, uintptr_t stream) {
  const Borrowed outputs = borrow(call.engine, tensors, true);
  const WithoutGil unlocked;
  call.engine.run({call.inputs.views, outputs.views, call.symbols, std::bit_cast<gpu::Stream>(stream)});
}

std::vector<std::pair<int, double>> profile(const Call& call, uintptr_t stream) {
  return transformed(call.engine.profile(call.inputs.views, std::bit_cast<gpu::Stream>(stream)),
                     [](const runtime::Timing& each) { return std::pair(each.launch, each.seconds * 1e6); });
}

// On the engine's device, with the contents of `tensor` if it has any.
nb::object on_device(const Engine& engine, const HostTensor& tensor) {
  gpu::Device& device = *engine.placement().device;
  const gpu::Memory memory = device.allocate(tensor.bytes());
  if (tensor.data) {
    device.upload(memory.address, tensor.data.get(), tensor.bytes(), nullptr);
    device.synchronize(nullptr);
  }
  return lend(
      {std::bit_cast<void*>(memory.address), tensor.dtype, tensor.shape, {}, device.description.ordinal},
      memory.owner, gpu_kind(engine) == "hip");
}

nb::object empty(const Engine& engine, const std::string& type, const std::vector<int64_t>& shape,
                 bool is_on_device) {
  if (is_on_device && engine.placement().device) return on_device(engine, {parse_dtype(type), shape});
  const HostTensor tensor = HostTensor::allocate(parse_dtype(type), shape);
  return lend(view_of(tensor), tensor.data);
}

nb::object to_device(const Engine& engine, nb::handle tensor) {
  const HostTensor host = to_host_tensor(tensor);
  return engine.placement().device ? on_device(engine, host) : lend(view_of(host), host.data);
}

// PyTorch's tensors on the model's device are read there, after the work on `stream`.
void set_weights(Engine& engine, const nb::iterable& named_tensors, bool borrows, uintptr_t stream) {
  Weights update;
  std::vector<nb::object> held;
  std::map<std::string, TensorView> on_device;
  for (const nb::handle item : named_tensors) {
    const auto name = nb::cast<std::string>(item[0]);
    const nb::object tensor = item[1];
    try {
      nb::dlpack::dltensor found;
      TensorView view;
      if (!borrows && peek_checked(tensor, found) && describe(found, gpu_kind(engine), view).empty() &&
          engine.can_read_in_place(view)) {
        held.push_back(tensor);
        on_device[name] = std::move(view);
      } else {
        update[name] = to_host_tensor(tensor, borrows);
      }
    } catch (const Error& error) {
      fail(ErrorKind::Weight, "cannot set weight '{}': {}", name, error.what());
    }
  }
  const WithoutGil unlocked;
  engine.set_weights(update, on_device, std::bit_cast<gpu::Stream>(stream));
}

// `tensors` has the prompt's by name. The callback gets a list of tokens.
nb::object generate(Engine& engine, const nb::dict& tensors, bool is_encoded, const std::string& settings,
                    const nb::object& callback, uintptr_t stream) {
  Borrowed borrowed{.gpu = gpu_kind(engine)};
  const auto view = [&](const char* name) -> std::optional<TensorView> {
    if (!tensors.contains(name)) return std::nullopt;
    borrowed.add(tensors[name], "argument", name, false);
    return borrowed.views.back();
  };
  const Prompt prompt{view("input").value(), view("mask"), view("decoder_input"), view("decoder_mask"),
                      is_encoded};
  std::function<bool(std::vector<int64_t>)> call;
  if (!callback.is_none()) call = nb::cast<decltype(call)>(callback);
  const TokenCallback on_tokens = [&](std::span<const int64_t> tokens) {
    return !call || call({tokens.begin(), tokens.end()});
  };
  HostTensor sequences;
  {
    const WithoutGil unlocked;
    sequences = engine.generate(prompt, runtime::parse_generation_options(settings), on_tokens,
                                std::bit_cast<gpu::Stream>(stream));
  }
  return lend(view_of(sequences), sequences.data);
}

using PythonEntry = std::tuple<std::string, const Graph*, std::map<std::string, std::string>>;

// Only the keywords that are given are set, so the defaults are those of the C++ options.
std::shared_ptr<Engine> compile(const std::vector<PythonEntry>& entries, const nb::kwargs& keywords) {
  compiler::Request request;
  compiler::Options& options = request.options;
  compiler::Progress progress;
  const auto take = [&]<class T>(const char* name, T& field) {
    if (const nb::object value = keywords.attr("pop")(name, nb::none()); !value.is_none())
      field = nb::cast<T>(value);
  };
  take("target", options.target);
  take("precision", options.precision);
  take("device", request.device);
  take("metadata", request.metadata);
  take("keep_fp32", options.keep_fp32);
  take("remove_padding", options.remove_padding);
  take("weight_precision", options.weight_precision);
  take("keep_16bit", options.keep_16bit);
  take("drop_wide_weights", options.drop_wide_weights);
  take("calibrate", request.calibrate);
  take("progress", progress);
  take("dump", options.dump);
  take("optimize", options.optimize);
  take("choose", options.choose);
  take("shortlist", options.shortlist);
  take("poison", request.poison);
  nb::dict lent;
  take("lent_weights", lent);
  for (const auto& [name, tensor] : lent)
    request.weights[nb::cast<std::string>(name)] = to_host_tensor(tensor, true);
  if (keywords.size() > 0)
    throw nb::type_error(nb::str("compile() has no options {}").format(keywords.keys()).c_str());
  options.progress = [&](const std::string& stage, int done, int total) {
    try {
      if (progress) progress(stage, done, total);
    } catch (const nb::python_error&) {
      InterruptScope::current()->interrupt();  // Python runs signal handlers in the callback too
      throw;
    }
  };
  // Another thread may go on building once the GIL is released.
  std::vector<compiler::Entry> snapshot;
  snapshot.reserve(entries.size());
  for (const auto& [name, graph, metadata] : entries) snapshot.push_back({name, graph->ir(), metadata});
  const WithoutGil unlocked;
  return compiler::make_engine(std::move(snapshot), request);
}

}  // namespace

void bind_model(nb::module_& core) {
  nb::class_<Call>(core, "Call")
      .def_prop_ro("output_shapes", &output_shapes)
      .def_ro("symbols", &Call::symbols)
      .def("run", &run)
      .def("profile", &profile, Unlocked());

  bind_plan(core);
  nb::class_<Engine>(core, "Engine")
      .def("begin_call", &begin_call, nb::keep_alive<0, 1>())
      .def("new_context", &Engine::new_context, Unlocked())
      .def("entry", &Engine::entry)
      .def(
          "reset", [](Engine& self, uintptr_t stream) { self.reset(std::bit_cast<gpu::Stream>(stream)); },
          Unlocked())
      .def("generate", &generate, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg())
      .def("empty", &empty)
      .def("to_device", &to_device)
      .def("synchronize", &Engine::synchronize, Unlocked())
      .def("set_weights", &set_weights, nb::arg(), nb::arg(), nb::arg() = 0)
      .def("set_weights_from_files", &Engine::set_weights_from_files, Unlocked())
      .def("save", &Engine::save, Unlocked())
      .def_prop_ro("device", [](const Engine& self) { return self.placement().name; })
      .def_prop_ro("plan", &Engine::plan)
      .def_prop_ro("head", [](const Engine& self) -> const plan::Plan& { return self.plans()[0]; })
      .def_prop_ro("entries", [](const Engine& self) {
        return transformed(self.plans(), std::mem_fn(&plan::Plan::entry));
      });

  core.def("compile", &compile);
  core.def(
      "load",
      [](const std::string& path, const std::string& device, bool poison) {
        return Engine::load(path, device, poison);
      },
      Unlocked());
  core.def("load_beside", &Engine::load_beside, Unlocked());
  core.def("load_without_device", &Engine::load_without_device, Unlocked());
}

}  // namespace ingot::python
